//! Tells the user's Python code from the libraries', by its file.

use std::path::Path;

use serde::{Deserialize, Serialize};
use trace::message::Module;

/// Whose a piece of Python code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Origin {
    Own,
    /// It has no file: it is from `python -c`, or a library has generated it.
    Unnamed,
    /// An installed package's.
    Package,
    /// The standard library's, or that of a script which only starts a package.
    Standard,
    /// `importlib`'s.
    Importer,
}

/// A Python function, or the body of a module or a class.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Code {
    pub function: String,
    pub file: String,
    pub origin: Origin,
}

/// Whether a name is `python` or `libpython` with a version and perhaps more, as in `python3.13t` and `python312.zip`.
fn is_versioned_python(name: &str) -> bool {
    let rest = name.strip_prefix("lib").unwrap_or(name).strip_prefix("python");
    rest.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
}

fn is_in_packages(path: &str) -> bool {
    path.split('/').any(|folder| folder == "site-packages" || folder == "dist-packages")
}

fn is_in_standard_library(path: &str) -> bool {
    let mut pairs = path.split('/').zip(path.split('/').skip(1));
    pairs.any(|(parent, folder)| parent.starts_with("lib") && is_versioned_python(folder))
}

impl Code {
    pub fn new(function: String, file: String) -> Self {
        let path = Path::new(&file);
        let is_entry_point = || {
            function == "<module>"
                && path.extension().is_none()
                && path.parent().is_some_and(|bin| bin.ends_with("bin"))
        };
        let origin = match () {
            () if file.starts_with("<frozen importlib._bootstrap") => Origin::Importer,
            () if file.starts_with("<frozen ") => Origin::Standard,
            // A notebook's cells, and what is typed at the prompt, are the user's.
            () if ["<ipython-input", "<python-input", "<stdin"].iter().any(|start| file.starts_with(start)) => {
                Origin::Own
            }
            () if file.starts_with('<') => Origin::Unnamed,
            () if is_in_packages(&file) => Origin::Package,
            () if is_in_standard_library(&file) || is_entry_point() => Origin::Standard,
            () => Origin::Own,
        };
        Self { function, file, origin }
    }
}

/// Whether a module is the `python` program or libpython.
pub fn is_interpreter(module: &Module) -> bool {
    let name = module.path().file_name().unwrap_or_default().to_string_lossy();
    name == "python" || is_versioned_python(&name)
}

/// Whether a module is the interpreter, or a part of its standard library or of an installed package.
pub fn has_module(module: &Module) -> bool {
    let path = module.path().to_string_lossy();
    is_interpreter(module) || is_in_packages(&path) || is_in_standard_library(&path)
}

/// The index of the frame to blame among Python frames of these origins, innermost first.
pub fn lead(origins: &[Origin]) -> Option<usize> {
    let innermost = |wanted: Origin| origins.iter().position(|&origin| origin == wanted);
    let of_command = || innermost(Origin::Unnamed).filter(|_| origins.last() == Some(&Origin::Unnamed));
    innermost(Origin::Own).or_else(of_command).or(innermost(Origin::Package)).or((!origins.is_empty()).then_some(0))
}

#[cfg(test)]
mod tests {
    use super::Origin::*;
    use super::*;

    #[test]
    fn code_is_told_apart_by_its_file() {
        for (function, file, origin) in [
            ("load", "/home/me/python3/job.py", Own),
            ("load", "/srv/lib/python_tools/job.py", Own),
            ("main", "/home/me/bin/tool", Own),
            ("<module>", "/srv/venv/bin/gunicorn", Standard),
            ("loads", "/usr/lib/python3.11/json/__init__.py", Standard),
            ("loads", "/usr/lib64/python3.14t/json/__init__.py", Standard),
            ("concat", "/srv/venv/lib/python3.12/site-packages/pandas/concat.py", Package),
            ("zeros", "/usr/lib/python3/dist-packages/numpy/core.py", Package),
            ("exec_module", "<frozen importlib._bootstrap_external>", Importer),
            ("run", "<frozen runpy>", Standard),
            ("__init__", "<string>", Unnamed),
        ] {
            assert_eq!(Code::new(function.into(), file.into()).origin, origin, "{file}");
        }
    }

    #[test]
    fn the_users_frame_leads_and_else_a_packages() {
        assert_eq!(lead(&[Standard, Unnamed, Package, Own, Own]), Some(3));
        assert_eq!(lead(&[Standard, Unnamed, Package, Standard]), Some(2));
        assert_eq!(lead(&[Package, Unnamed]), Some(1));
        assert_eq!(lead(&[Standard, Standard]), Some(0));
    }
}
