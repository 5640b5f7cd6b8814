//! Checks that imports point one way, by reading the source.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The folders of `agent/src`, from the bottom up.
const LAYERS: [&str; 9] = ["sys", "record", "subscribe", "loader", "sources", "compat", "diagnostics", "api", "start"];

type ModulePath = Vec<String>;

/// The paths that go on from `prefix` at the start of `tokens`. A `{…}` group gives one for each of its items.
fn paths_from(mut prefix: ModulePath, tokens: &[TokenTree]) -> Vec<ModulePath> {
    let is = |token: &TokenTree, mark: char| matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark);
    match tokens {
        [TokenTree::Ident(name), rest @ ..] => {
            match name.to_string().as_str() {
                "crate" => prefix.clear(),
                "super" => _ = prefix.pop(),
                "self" => {}
                name => prefix.push(name.into()),
            }
            match rest {
                [one, two, rest @ ..] if is(one, ':') && is(two, ':') => paths_from(prefix, rest),
                _ => vec![prefix],
            }
        }
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let items = Vec::from_iter(group.stream());
            let items = items.split(|token| is(token, ',')).filter(|item| !item.is_empty());
            items.flat_map(|item| paths_from(prefix.clone(), item)).collect()
        }
        _ => vec![prefix],
    }
}

/// Every path in a module's code that starts with `crate::` or `super::`, from the crate's root. A macro's `$crate::` is
/// left out: it is the import of whoever uses the macro.
fn imports(module: &[String], code: TokenStream) -> Vec<ModulePath> {
    let tokens = Vec::from_iter(code);
    let text = |index: usize| tokens.get(index).map(ToString::to_string).unwrap_or_default();
    let mut all = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let before = |distance: usize| text(index.wrapping_sub(distance));
        match token {
            TokenTree::Group(group) => {
                let mut inner = module.to_vec();
                inner.extend((before(2) == "mod").then(|| before(1)));
                all.extend(imports(&inner, group.stream()));
            }
            TokenTree::Ident(name) if (name == "crate" || name == "super") && text(index + 1) == ":" => {
                let continues_path = before(1) == ":" && before(2) == ":";
                if !continues_path && before(1) != "$" {
                    all.extend(paths_from(module.to_vec(), &tokens[index..]));
                }
            }
            _ => {}
        }
    }
    all
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Each module of a crate but its root, with each of its imports.
fn imports_of_crate(name: &str) -> Vec<(ModulePath, ModulePath)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
    let mut all = Vec::new();
    for file in files(&root).iter().filter(|file| file.extension().is_some_and(|ending| ending == "rs")) {
        let stem = file.strip_prefix(&root).unwrap().with_extension("");
        let module =
            Vec::from_iter(stem.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod"));
        if module != ["lib"] {
            let code = fs::read_to_string(file).unwrap().parse().unwrap();
            all.extend(imports(&module, code).into_iter().map(|import| (module.clone(), import)));
        }
    }
    all
}

fn describe<'a>(imports: impl Iterator<Item = &'a (ModulePath, ModulePath)>) -> Vec<String> {
    imports.map(|(module, import)| format!("{} imports {}", module.join("::"), import.join("::"))).collect()
}

/// The imports by which one child of the module `parent` names another.
fn imports_between_children(name: &str, parent: &str) -> Vec<String> {
    let all = imports_of_crate(name);
    let child = |path: &ModulePath| path.get(1).filter(|_| path[0] == parent).cloned();
    let children = BTreeSet::from_iter(all.iter().filter_map(|(module, _)| child(module)));
    assert!(children.len() > 1, "{name} has no modules in {parent}");
    describe(all.iter().filter(|(module, import)| match (child(module), child(import)) {
        (Some(own), Some(other)) => own != other && children.contains(&other),
        _ => false,
    }))
}

#[test]
fn each_layer_of_the_agent_imports_only_from_those_below_it() {
    let all = imports_of_crate("agent");
    let level = |path: &ModulePath| LAYERS.iter().position(|layer| Some(*layer) == path.first().map(String::as_str));
    assert_eq!(BTreeSet::from_iter(all.iter().map(|(module, _)| level(module))), (0..LAYERS.len()).map(Some).collect());
    // What the root re-exports is from the top layers.
    let upwards = all.iter().filter(|(module, import)| level(import).is_none() || level(import) > level(module));
    assert_eq!(describe(upwards), [""; 0]);
}

#[test]
fn no_source_of_events_imports_another() {
    assert_eq!(imports_between_children("agent", "sources"), [""; 0]);
}

#[test]
fn no_output_format_imports_another() {
    assert_eq!(imports_between_children("report", "formats"), [""; 0]);
}

#[test]
fn imports_are_found_however_they_are_written() {
    let code =
        "use crate::{a::{self, B}, c}; use super::super::d::*; pub(crate) fn f(x: super::E) { m!(crate::g::h()) }
        mod tests { use super::i; } macro_rules! m { () => { $crate::j } } // crate::k";
    let found = imports(&["one".into(), "two".into()], code.parse().unwrap());
    assert_eq!(
        Vec::from_iter(found.iter().map(|path| path.join("::"))),
        ["a", "a::B", "c", "d", "one::E", "g::h", "one::two::i"]
    );
}
