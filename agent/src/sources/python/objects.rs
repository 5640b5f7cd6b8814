//! The blocks of Python's own allocator.
//!
//! A patch of `PyObject_Malloc` would miss the calls that were inlined. So the agent wraps the allocators of the MEM and OBJ
//! domains, through `PyMem_SetAllocator`. It does that when the main thread's state is first bound to its thread: the
//! interpreter has chosen its allocators by then, and has made no object yet.

use std::ffi::c_int;
use std::ops::Range;

use hook::symbols::Function;
use hook::{Call, Hook, Import, Module, Threads};

use super::build::Build;
use super::handlers::{self, CALL_NAMES, HANDLERS};
use crate::loader::{Source, patcher};
use crate::record::modules::LoadedModule;
use crate::record::python::Getter;
use crate::record::{self, CallNames};
use crate::sys::foreign;
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::settings::settings;

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
const DOMAINS: [c_int; 2] = [1, 2];

static API: Guarded<Option<&Api>> = Guarded::new(None);
/// Each domain that has been wrapped, with its allocator before and after that.
static WRAPPED: Guarded<Vec<(c_int, Allocator, Allocator)>> = Guarded::new(Vec::new());

/// `PyMemAllocatorEx`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
struct Allocator {
    context: usize,
    /// malloc, calloc, realloc and free. Each takes the context first.
    functions: [usize; 4],
}

type AllocatorAccess = unsafe extern "C" fn(c_int, *mut Allocator);

/// The interpreter's functions for this.
struct Api {
    module: Module,
    addresses: Range<usize>,
    get_allocator: AllocatorAccess,
    set_allocator: AllocatorAccess,
    own_state: Getter,
    is_initialized: Getter,
    is_finalizing: Getter,
    is_free_threaded: bool,
}

pub struct PythonObjects;

impl Source for PythonObjects {
    fn name(&self) -> &'static str {
        "python objects"
    }

    fn is_wanted(&self) -> bool {
        settings().is_some_and(|settings| settings.python_objects)
    }

    fn call_names(&self) -> Option<&'static CallNames> {
        Some(&CALL_NAMES)
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, _: Threads) {
        let Some(build) = self.is_wanted().then(|| Build::of(&loaded.module)).flatten() else { return };
        let Some(api) = Api::of(&build, loaded).filter(|_| API.borrow(held).is_none()) else {
            return record::mark_incomplete(held, format!("cannot see the objects of {build} in {}", loaded.path()));
        };
        let api = &*Box::leak(Box::new(api));
        *API.borrow_mut(held) = Some(api);
        // SAFETY: it only reads a flag.
        if unsafe { (api.is_initialized)() } as c_int != 0 {
            api.wrap_allocators(|wrap| wrap(held));
        }
    }

    fn hooks_imports(&self, held: Held<'_>) -> bool {
        API.borrow(held).is_some()
    }

    fn import_hook(&self, held: Held<'_>, import: &Import<'_>) -> Option<Hook> {
        let api = API.borrow(held).filter(|_| import.name == b"pthread_setspecific")?;
        // The name is in the importing module's own table of strings.
        api.addresses
            .contains(&(import.name.as_ptr() as usize))
            .then(|| Hook::new(on_set_specific, std::ptr::from_ref(api) as usize))
    }

    fn unload(&self, held: Held<'_>, addresses: &Range<usize>) {
        if let Some(api) = API.borrow_mut(held).take_if(|api| addresses.contains(&api.addresses.start)) {
            api.unwrap_allocators(held);
        }
    }

    fn after_fork(&self, _: Held<'_>) {
        handlers::after_fork();
    }
}

impl Api {
    fn of(build: &Build<'_>, loaded: &LoadedModule) -> Option<Self> {
        // SAFETY: both functions that are asked for have that signature.
        let access = |name| build.address(name).map(|at| unsafe { std::mem::transmute::<usize, AllocatorAccess>(at) });
        loaded.module.imports().find(|import| import.name == b"pthread_setspecific")?;
        build.known_minor().filter(|minor| (9..=14).contains(minor))?;
        Some(Self {
            module: loaded.module,
            addresses: loaded.range(),
            get_allocator: access("PyMem_GetAllocator")?,
            set_allocator: access("PyMem_SetAllocator")?,
            own_state: build.getter("PyGILState_GetThisThreadState")?,
            is_initialized: build.getter("Py_IsInitialized")?,
            is_finalizing: build.is_finalizing()?,
            is_free_threaded: build.is_free_threaded(),
        })
    }

    fn allocator(&self, domain: c_int) -> Allocator {
        let mut allocator = Allocator::default();
        // SAFETY: it fills in the structure.
        unsafe { (self.get_allocator)(domain, &mut allocator) };
        allocator
    }

    /// Gives an interpreter that goes on running its own allocators back, unless others have been put on top.
    fn unwrap_allocators(&self, held: Held<'_>) {
        let wrapped = std::mem::take(&mut *WRAPPED.borrow_mut(held));
        // SAFETY: it only reads a flag, and its module is still mapped.
        if hook::is_readable(self.is_initialized as usize) && unsafe { (self.is_initialized)() } as c_int != 0 {
            for (domain, mut original, _) in wrapped.into_iter().rev().filter(|one| self.allocator(one.0) == one.2) {
                // SAFETY: the wrappers only passed each call on to these functions, with the same context.
                unsafe { (self.set_allocator)(domain, &mut original) };
            }
        }
    }

    /// `with_lock` runs its argument with the agent's lock held.
    fn wrap_allocators(&self, with_lock: impl Fn(&mut dyn FnMut(Held<'_>))) {
        for (first_row, domain) in (0..).step_by(HANDLERS.len()).zip(DOMAINS) {
            let original = self.allocator(domain);
            let mut allocator = original;
            let mut is_wrapped = false;
            with_lock(&mut |held| match self.wrap(held, &mut allocator, first_row) {
                Ok(()) => {
                    WRAPPED.borrow_mut(held).push((domain, original, allocator));
                    is_wrapped = true;
                }
                Err(cause) => record::mark_incomplete(held, format!("cannot see Python's objects, because {cause}")),
            });
            if is_wrapped {
                // SAFETY: the functions pass each call on. The context is unchanged, so a thread that reads the allocator
                // while it is being replaced can use any mix of old and new.
                unsafe { (self.set_allocator)(domain, &mut allocator) };
            }
        }
    }

    fn wrap(&self, held: Held<'_>, allocator: &mut Allocator, first_row: usize) -> Result<(), String> {
        // Its collector finds objects by walking the heap, and knows of the debug hooks' header only while they are on top.
        if self.is_free_threaded && allocator.context != 0 {
            return Err("this free-threaded build has debug hooks on its allocator".into());
        }
        for ((row, handler), function) in (first_row..).zip(HANDLERS).zip(&mut allocator.functions) {
            let original = Function { address: *function, size: 0 };
            let wrapped = patcher(held).wrap(&self.module, original, Hook::new(handler, row));
            *function = wrapped.map_err(|refusal| refusal.to_string())?;
        }
        Ok(())
    }
}

unsafe extern "C-unwind" fn on_set_specific(call: &Call) -> usize {
    // SAFETY: the context is a leaked `Api`, whose module has made this call. Its getters only read the interpreter's memory.
    unsafe {
        let api = &*(call.context() as *const Api);
        let is_starting = (api.is_initialized)() as c_int == 0 && (api.is_finalizing)() as c_int == 0;
        let had_no_state = is_starting && foreign::is_native() && (api.own_state)() == 0;
        let result = call.forward();
        if had_no_state && (api.own_state)() != 0 {
            api.wrap_allocators(|wrap| _ = lock::with(wrap));
        }
        result
    }
}
