//! Builds test programs. `libNAME.c` becomes `libNAME.so`, and `NAME.c` becomes `NAME`; a comment line
//! `// flags: ...` in the source adds compiler flags.

use std::fs;
use std::path::Path;

use crate::{Run, Sandbox, release, source};

/// The rest of each line of a source file that starts with `// NAME: `.
pub fn directives(file: &Path, name: &str) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let start = format!("// {name}: ");
    text.lines().filter_map(|line| Some(line.strip_prefix(&start)?.into())).collect()
}

impl Sandbox {
    /// Builds a source file of the `tests` folder.
    #[track_caller]
    pub fn build(&self, path: &str, flags: &[&str]) {
        self.build_into(&source(path), "".as_ref(), flags);
    }

    /// Builds a source file that links a library of the release build.
    #[track_caller]
    pub fn build_against(&self, path: &str, library: &str) {
        let folder = release("").display().to_string();
        self.build(path, &["-L", &folder, &format!("-Wl,-rpath,{folder}"), "-l", library]);
    }

    /// Builds all the sources in a folder, libraries first, into the same layout.
    pub fn build_folder(&self, folder: &Path, into: &Path) {
        let mut entries: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        entries.sort();
        for entry in entries {
            if entry.is_dir() {
                self.build_folder(&entry, &into.join(entry.file_name().unwrap()));
            } else {
                self.build_into(&entry, into, &[]);
            }
        }
    }

    #[track_caller]
    fn build_into(&self, file: &Path, folder: &Path, flags: &[&str]) {
        fs::create_dir_all(self.path(folder)).unwrap();
        let name = file.file_stem().unwrap();
        let is_c = file.extension().unwrap() == "c";
        let compiler: &str = if is_c { &self.platform.c_compiler } else { &self.platform.cxx_compiler };
        let mut command = self.command(&[compiler, "-O2", "-g", "-pthread", "-Wall", "-Werror", "-I"]);
        command.arg(source("programs")).arg("-I").arg(source("../agent/include")).arg(file).arg("-o");
        if name.as_encoded_bytes().starts_with(b"lib") {
            command.arg(folder.join(name).with_extension("so")).args(["-fPIC", "-shared"]);
        } else {
            command.arg(folder.join(name));
        }
        let own_flags = directives(file, "flags").join(" ");
        if own_flags.split_whitespace().any(|flag| flag.starts_with("-l")) {
            command.args(["-L.", "-Wl,--no-as-needed,-rpath,$ORIGIN"]);
        }
        command.args(own_flags.split_whitespace()).args(flags);
        // The platform's flags name a loader, which a static program must not have.
        if !flags.iter().any(|flag| flag.starts_with("-static")) {
            command.args(&self.platform.flags);
        }
        command.run().success();
    }
}
