//! The ranges that are mapped already: for libucs, and for a handler that asks for existing GPU allocations.

use std::ffi::{CString, c_char, c_int, c_void};

use crate::calls::symbol_range;

/// `UCS_MEMORY_TYPE_UNKNOWN` in UCX 1.22.
const LATEST_UNKNOWN_TYPE: usize = 10;

pub struct Region {
    pub address: usize,
    pub size: usize,
    protection: c_int,
    path: Vec<u8>,
}

fn parse(line: &[u8]) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let address = usize::from_str_radix(start, 16).ok()?;
    let size = usize::from_str_radix(end, 16).ok()? - address;
    let rights = fields.next()?.iter().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
    let protection = rights.filter(|&(&letter, _)| letter != b'-').map(|(_, bit)| bit).sum();
    Some(Region { address, size, protection, path: fields.nth(3).unwrap_or_default().trim_ascii_start().to_vec() })
}

fn all() -> Vec<Region> {
    std::fs::read("/proc/self/maps").unwrap_or_default().split(|&byte| byte == b'\n').filter_map(parse).collect()
}

/// The ranges that may be GPU memory, if a driver is loaded: its devices' files, and whatever the CPU cannot access.
pub fn of_gpus() -> Vec<Region> {
    let mut regions = all();
    let is_driver = |region: &Region| {
        let name = region.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        ["libcuda.so", "libamdhip64.so", "libhsa-runtime64.so"].iter().any(|start| name.starts_with(start.as_bytes()))
    };
    let has_driver = regions.iter().any(is_driver);
    let is_device = |path: &[u8]| path.starts_with(b"/dev/nvidia") || path.starts_with(b"/dev/dri");
    regions.retain(|region| has_driver && (region.protection == libc::PROT_NONE || is_device(&region.path)));
    regions
}

/// `UCS_MEMORY_TYPE_UNKNOWN`, which is the number of types, and so differs from version to version. The client's libucs
/// has a name for each type, one for this value, and a null pointer.
pub fn unknown_memory_type() -> usize {
    (symbol_range(c"ucs_memory_type_names").len() / size_of::<usize>()).checked_sub(2).unwrap_or(LATEST_UNKNOWN_TYPE)
}

type Visitor = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, *const c_char) -> c_int;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucm_parse_proc_self_maps(visit: Visitor, argument: *mut c_void) {
    for Region { address, size, protection, path } in all() {
        let path = CString::new(path).unwrap_or_default();
        // SAFETY: the client has given this function for this argument.
        if unsafe { visit(argument, address, size, protection, path.as_ptr()) } != 0 {
            break;
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_get_page_size() -> usize {
    // SAFETY: it only reads what the kernel passed to the process.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}
