//! Says how to obtain the names that are missing.

use protocol::symbols::debug_files::hex;
use trace::message::Module;

use crate::stacks::Stacks;

/// Each runtime that generates code: how the file names of its modules start, and how it is made to write a perf map.
const RUNTIMES: [(&[&str], &str); 4] = [
    (&["node", "libnode."], "run node with --perf-basic-prof --interpreted-frames-native-stack"),
    (&["libjvm."], "run java with -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit"),
    (&["luajit", "libluajit"], "build LuaJIT with XCFLAGS=-DLUAJIT_USE_PERFTOOLS, or run it with -joff"),
    (&["python", "libpython"], "run python with -X perf"),
];

/// For generated code that has no perf map.
pub fn for_generated_code(stacks: &Stacks) -> String {
    let is_loaded = |start: &&str| {
        let mut names = stacks.modules().filter_map(|module| module.path().file_name());
        names.any(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    let known = RUNTIMES.iter().find(|(starts, _)| starts.iter().any(is_loaded));
    format!("no names for generated code: {}", known.map_or("have its runtime write /tmp/perf-PID.map", |(_, how)| how))
}

/// For a module whose file is not there, for this reason.
pub fn for_missing_file(module: &Module, why: &str) -> String {
    format!("no names for {}: {why}; --sysroot or --debug-dir can point to a copy", module.path().display())
}

/// For a module that has only the symbols that it exports.
pub fn for_stripped_file(module: &Module) -> String {
    let how = match &module.build_id[..] {
        [] => "build it without stripping it".into(),
        id => format!(
            "install its debug package, set DEBUGINFOD_URLS, or give --debug-dir a file with build ID {}",
            hex(id)
        ),
    };
    format!("no names for parts of {}, which is stripped: {how}", module.path().display())
}
