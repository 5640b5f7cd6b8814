//! Knows the code that comes with a language, so that reports can lead with the user's own.

use std::os::unix::ffi::OsStrExt;

use trace::message::Module;

const LIBRARIES: &[&str] = &[
    "ld-linux",
    "libc.so",
    "libm.so",
    "libdl.so",
    "libpthread.so",
    "libgcc_s.so",
    "libstdc++.so",
    "libc++.so",
    "libc++abi.so",
    "libstd-",
    "libjemalloc.so",
    "libmimalloc",
    "libtcmalloc",
    "libcuda.so",
    "libcudart",
    "libnode.so",
    "libjvm.so",
    "libjli.so",
    "libjava.so",
    "libluajit",
];
const PROGRAMS: &[&[u8]] = &[b"node", b"nodejs", b"java", b"luajit"];
/// How V8, HotSpot and CPython begin the names of what they generate for their own use.
const GENERATED: &[&str] = &["Builtin:", "BytecodeHandler:", "Stub:", "Interpreter", "StubRoutines", "I2C/C2I", "py::"];
const SOURCE_FOLDERS: &[&str] = &["/include/c++/", "/usr/include/", "/rustc/", "/rust/deps/", "/lib/rustlib/src/"];
/// The namespaces `std` and `__gnu_cxx`, mangled: a demangled template starts with its return type.
const CXX_SYMBOLS: &[&str] = &["_ZSt", "_ZNSt", "_ZNKSt", "_ZNSs", "_ZNSa", "_ZN9__gnu_cxx", "_ZNK9__gnu_cxx"];
const RUST_CRATES: &[&str] = &["std::", "core::", "alloc::", "hashbrown::"];

pub fn has_module(module: &Module) -> bool {
    let name = module.path().file_name().unwrap_or_default().as_bytes();
    PROGRAMS.contains(&name) || LIBRARIES.iter().any(|library| name.starts_with(library.as_bytes()))
}

/// Whether a name in a perf map is of the runtime's own code, or of its standard library's.
pub fn has_generated(name: &str) -> bool {
    // HotSpot puts a method's return type first.
    let is_javas = name
        .split(' ')
        .nth(1)
        .is_some_and(|method| ["java.", "jdk.", "sun."].iter().any(|start| method.starts_with(start)));
    is_javas || name.contains(" node:") || GENERATED.iter().any(|start| name.starts_with(start))
}

/// Whether a function in the user's module was put there by the compiler or a standard library.
pub fn has_function(symbol: &str, demangled: &str, file: Option<&str>) -> bool {
    let is_glue = symbol == "_start"
        || ["__rust", "__rdl_", "__cudart", "libcudart_static_", "cudaMalloc", "cudaHost"]
            .iter()
            .any(|start| demangled.starts_with(start));
    is_glue
        || match file {
            Some(file) => SOURCE_FOLDERS.iter().any(|folder| file.contains(folder)),
            None => {
                let path = demangled.trim_start_matches("<T as ").trim_start_matches(['<', '&']);
                CXX_SYMBOLS.iter().any(|start| symbol.starts_with(start))
                    || RUST_CRATES.iter().any(|start| path.starts_with(start))
            }
        }
}

/// Parts of the names of the functions within which libc and libstdc++ allocate what they keep to the end.
const RUNTIME_CACHES: &[&str] = &[
    "_doallocate",
    "doallocbuf",
    "setlocale",
    "_nl_",
    "gettext",
    "textdomain",
    "gconv",
    "tzset",
    "__tz",
    "localtime",
    "gmtime",
    "mktime",
    "ctime",
    "strftime",
    "nss",
    "getpw",
    "getgr",
    "gethostby",
    "__res",
    "dlerror",
    "atexit",
    "on_exit",
    "atfork",
    "setenv",
    "environ",
    "putenv",
    "strerror",
    "strsignal",
    "pthread_setspecific",
    "ios_base::",
];

/// Whether a block is one that the runtime keeps for itself, and that the program has no way to free.
pub fn is_kept_by_runtime(frames: &[std::rc::Rc<super::Frame>]) -> bool {
    let is_in = |frame: &super::Frame, names: &[&str]| {
        frame.module.as_ref().is_some_and(|module| names.iter().any(|name| module.starts_with(name)))
    };
    let mut inner = frames.iter().take_while(|frame| {
        is_in(frame, &["libc.so", "libc-2", "libpthread", "libdl", "libnss_", "libstdc++.so", "ld-linux", "ld-2"])
    });
    // The loader allocates for its modules and threads, and runs the constructor that sets aside memory for exceptions.
    inner.any(|frame| is_in(frame, &["ld-"]) || RUNTIME_CACHES.iter().any(|part| frame.function.contains(part)))
}
