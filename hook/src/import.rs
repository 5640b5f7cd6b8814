//! Hooks the slots through which a module calls the functions of others.
//!
//! No symbol is looked up here. A listener forwards to what the loader put in the slot, or will put
//! there, so symbol versions, indirect functions and deep binding all stay as they were.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use object::elf::{self, DynamicTag, STT_FUNC, STT_GNU_IFUNC};
use object::{NativeEndian, SymbolIndex};

use crate::{Hook, Listener, Module, Patcher, Preserve, Refusal, arch, protection};

/// An `Elf64_Rela` whose offset can be changed while the loader may be reading it.
#[repr(C)]
struct Relocation {
    offset: AtomicUsize,
    info: u64,
    addend: i64,
}

/// A slot that the loader fills with a function's address.
pub struct Import<'a> {
    /// The function's name.
    pub name: &'a [u8],
    /// Whether the slot is only ever jumped through. The program may also compare or store the address in any other slot.
    pub call_only: bool,
    /// Whether the symbol is known to be a function, and not data.
    pub is_function: bool,
    module: &'a Module,
    relocation: &'a Relocation,
}

impl Module {
    /// The module's imports, including those of functions that it defines but lets others replace.
    pub fn imports(&self) -> impl Iterator<Item = Import<'_>> {
        let table = |start: DynamicTag, size: DynamicTag| {
            let start = self.dynamic_address(start)?;
            let count = self.dynamic_value(size)? / size_of::<Relocation>();
            // SAFETY: the dynamic section says that this many relocations are there.
            Some(unsafe { std::slice::from_raw_parts(start as *const Relocation, count) })
        };
        // The relocations without a symbol come first, and can be millions.
        let without_symbol = self.dynamic_value(elf::DT_RELACOUNT).unwrap_or(0);
        let data = table(elf::DT_RELA, elf::DT_RELASZ).and_then(|all| all.get(without_symbol..));
        let calls = table(elf::DT_JMPREL, elf::DT_PLTRELSZ);
        let symbols = self.dynamic_symbols().unwrap_or_default();
        [data, calls].into_iter().flatten().flatten().filter_map(move |relocation| {
            let kind = elf::RelocationType(relocation.info as u32);
            let call_only = kind == arch::CALL_RELOCATION;
            if !(call_only || arch::ADDRESS_RELOCATIONS.contains(&kind) && relocation.addend == 0) {
                return None;
            }
            let symbol = symbols.symbol(SymbolIndex((relocation.info >> 32) as usize)).ok()?;
            let name = symbols.symbol_name(NativeEndian, symbol).ok()?;
            let is_function = call_only || [STT_FUNC, STT_GNU_IFUNC].contains(&symbol.st_type());
            Some(Import { name, call_only, is_function, module: self, relocation })
        })
    }

    /// The `slots` that the module's code calls or jumps through, and uses in no other way.
    pub fn only_called(&self, slots: &BTreeSet<usize>) -> BTreeSet<usize> {
        let (Some(&first), Some(&last)) = (slots.first(), slots.last()) else { return BTreeSet::new() };
        let mut called = BTreeSet::new();
        let mut loaded = BTreeSet::new();
        for code in self.code() {
            arch::addresses_loaded(code, code.as_ptr() as usize, |slot, is_call| {
                if (first..=last).contains(&slot) && slots.contains(&slot) {
                    if is_call { &mut called } else { &mut loaded }.insert(slot);
                }
            });
        }
        &called - &loaded
    }
}

impl Import<'_> {
    /// The slot's address.
    pub fn slot(&self) -> usize {
        self.module.bias().wrapping_add(self.relocation.offset.load(Acquire))
    }

    /// What is in the slot.
    pub fn target(&self) -> usize {
        // SAFETY: a relocation names the slot, so it is a word of mapped memory.
        unsafe { (self.slot() as *const usize).read_unaligned() }
    }

    /// Fills in the slot for good, as the loader would have if something had defined the function at `address`.
    ///
    /// # Safety
    ///
    /// The loader must be done relocating the module, and the code at `address` must suit its callers.
    pub unsafe fn bind(&self, address: usize) -> Result<(), Refusal> {
        let slot = Some(self.slot()).filter(|slot| slot.is_multiple_of(8)).ok_or(Refusal::Unmovable)?;
        // SAFETY: a relocation names the slot, so it is a word of mapped memory, and it is aligned.
        unsafe { store(self.module, AtomicUsize::from_ptr(slot as *mut usize), address) }
    }
}

impl Patcher {
    /// Sends the calls through `import` to `hook`.
    ///
    /// # Safety
    ///
    /// The loader must be done relocating the module, and the handler must suit the function.
    pub unsafe fn hook_import(&mut self, import: &Import<'_>, hook: Hook) -> Result<(), Refusal> {
        let module = import.module;
        let address = import.slot();
        if !address.is_multiple_of(8) {
            return Err(Refusal::Unmovable);
        }
        // SAFETY: a relocation names the slot, so it is a word of mapped memory, and it is aligned.
        let slot = unsafe { AtomicUsize::from_ptr(address as *mut usize) };
        let target = slot.load(Acquire);
        let maybe_unbound = import.call_only && module.range().contains(&target);
        let key = (target, hook.handler as usize, hook.context);
        let mut lazy = None;
        let stub = match self.imports.get(&key) {
            // A weak import that nothing defines.
            _ if target == 0 => return Ok(()),
            Some(&stub) if !maybe_unbound => stub,
            _ => {
                let listener = Listener::leak(hook, target);
                // SAFETY: a slot outside the module is the first field of an earlier listener.
                let earlier = (!module.range().contains(&address)).then(|| unsafe { &*(address as *const Listener) });
                listener.slot.store(earlier.map_or(address, |earlier| earlier.slot.load(Acquire)), Release);
                let stub = self.stubs.add_for(&module.range(), listener, hook.preserve)?;
                self.journal.wrappers.extend((hook.preserve != Preserve::Frame).then_some((stub, listener)));
                if maybe_unbound {
                    // Lazy binding would overwrite the slot at the first call. Point the relocation at the listener's `next`.
                    let offset = &import.relocation.offset;
                    // SAFETY: the module is relocated.
                    unsafe { store(module, offset, (listener.next.as_ptr() as usize).wrapping_sub(module.bias()))? };
                    lazy = Some((offset.as_ptr() as usize, listener));
                } else {
                    self.imports.insert(key, stub);
                }
                stub
            }
        };
        self.journal.slots.push(SlotChange {
            place: module.range().start,
            module: *module,
            address,
            target,
            stub,
            lazy,
        });
        // SAFETY: the module is relocated.
        unsafe { store(module, slot, stub) }
    }
}

/// Changes a word that is in `module`, or else in a listener.
///
/// # Safety
///
/// The module must be relocated, so that its pages have their final protection.
unsafe fn store(module: &Module, word: &AtomicUsize, value: usize) -> Result<(), Refusal> {
    let address = word.as_ptr() as usize;
    if !module.range().contains(&address) {
        // An earlier hook has pointed the relocation at its listener's `next`, which is always writable.
        word.store(value, Release);
        return Ok(());
    }
    // SAFETY: the pages have the protection that the loader has left on them.
    unsafe { protection::unprotected(address..address + 8, module.protection(address), || word.store(value, Release)) }
}

/// A slot that has been hooked.
pub(crate) struct SlotChange {
    /// The module's first address, which can be asked for when it has been unmapped.
    pub place: usize,
    module: Module,
    address: usize,
    /// What was in the slot.
    target: usize,
    stub: usize,
    /// If the slot may have been unbound: the address of its relocation's offset, and the listener that this now points at.
    lazy: Option<(usize, &'static Listener)>,
}

impl SlotChange {
    /// Gives the slot back, unless someone else has changed it since.
    ///
    /// # Safety
    ///
    /// The module must still be loaded.
    pub unsafe fn undo(self) {
        let Self { module, address, target, stub, lazy, .. } = self;
        // SAFETY: both are aligned words of the loaded module, or of a listener, which is never freed.
        unsafe {
            let slot = AtomicUsize::from_ptr(address as *mut usize);
            if slot.load(Acquire) == stub {
                // If the system no longer allows a write, the hook stays, and only passes calls on.
                let _ = store(&module, slot, lazy.map_or(target, |(_, listener)| listener.next()));
                if let Some((offset, _)) = lazy {
                    let _ = store(
                        &module,
                        AtomicUsize::from_ptr(offset as *mut usize),
                        address.wrapping_sub(module.bias()),
                    );
                }
            }
        }
    }
}
