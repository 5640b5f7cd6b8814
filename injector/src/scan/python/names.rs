//! Finds the objects that Python code can name, as in `app.cache.entries`, and gives each its shortest name.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::attributes::Attribute;
use super::objects::Objects;
use crate::scan::memory::Memory;
use crate::scan::nodes::{Nodes, Vertex};

/// The most attributes in a name, after its module.
const MAX_STEPS: usize = 4;
const MAX_NAMES: usize = 500_000;

/// The entries of `sys.modules`. A module is moved to its end when it has been imported, so one that defines an object
/// comes before those that import it. The main module is put last for the same reason.
fn modules(memory: &mut Memory<'_>, objects: &mut Objects, nodes: &Nodes) -> Vec<Attribute> {
    let is_module =
        |&vertex: &Vertex| objects.type_of(vertex).is_some_and(|number| objects.type_name(number) == "module");
    let candidates =
        (0..nodes.all.len() as Vertex).filter(is_module).filter_map(|vertex| objects.address(vertex, nodes));
    let all = Vec::from_iter(candidates);
    let of_sys = |module: u64| {
        let dict = objects.dictionary(memory, module)?;
        let entries = objects.entries(memory, dict);
        let value = |wanted: &str| entries.iter().find(|(name, _)| name == wanted).map(|&(_, value)| value);
        (objects.string(memory, value("__name__")?)? == "sys").then_some(())?;
        Some(objects.entries(memory, value("modules")?))
    };
    // Each subinterpreter has a `sys` of its own.
    let mut modules = Vec::from_iter(all.into_iter().filter_map(of_sys).flatten());
    modules.sort_by_key(|(name, _)| name == "__main__" || name == "__mp_main__");
    modules
}

/// Each name, with the node of its object.
pub fn names(memory: &mut Memory<'_>, objects: &mut Objects, nodes: &Nodes) -> Vec<(String, Vertex)> {
    let mut found = Vec::new();
    let mut seen = HashSet::default();
    // Each has the types on the way to it, and none if it is a module.
    let mut pending =
        VecDeque::from_iter(modules(memory, objects, nodes).into_iter().map(|module| (module, Vec::new())));
    while let Some(((name, object), types)) = pending.pop_front().filter(|_| found.len() < MAX_NAMES) {
        let Some(vertex) = nodes.at(object).filter(|&vertex| objects.address(vertex, nodes) == Some(object)) else {
            continue;
        };
        let Some(own_type) = objects.type_of(vertex) else { continue };
        // The rest of a linked list belongs to its head.
        if types.iter().skip(1).any(|&above| above == own_type) || !seen.insert(vertex) {
            continue;
        }
        let mut attributes = Vec::new();
        if types.is_empty() {
            // Each function of a module refers to its dictionary.
            let dict = objects.dictionary(memory, object);
            attributes.extend(dict.map(|dict| objects.entries(memory, dict)).unwrap_or_default());
            attributes.extend(dict.map(|dict| ("__dict__".into(), dict)));
        } else if types.len() < MAX_STEPS {
            attributes = objects.attributes(memory, object);
        }
        let types = [&types[..], &[own_type]].concat();
        pending.extend(attributes.into_iter().map(|(own, value)| ((format!("{name}.{own}"), value), types.clone())));
        found.push((name, vertex));
    }
    found
}
