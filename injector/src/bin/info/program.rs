//! What could be traced in a program, as far as its file tells.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hook::symbols::Function;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use protocol::program::{Obstacle, obstacle};
use serde_json::{Value, json};

/// Each allocator's name, the start of its library's file name, and a symbol that only it defines.
const ALLOCATORS: [(&str, &str, &str); 4] = [
    ("jemalloc", "libjemalloc", "mallctl"),
    ("mimalloc", "libmimalloc", "mi_malloc"),
    ("tcmalloc", "libtcmalloc", "tc_malloc"),
    ("AddressSanitizer", "libasan", "__asan_init"),
];

fn find(path: &Path) -> PathBuf {
    let in_path =
        || inject_run::launch::program::Program::find(path.as_os_str(), std::env::var_os("PATH").as_deref()).ok();
    (!path.exists())
        .then(in_path)
        .flatten()
        .map_or(path.into(), |found| std::ffi::OsStr::from_bytes(found.path.as_bytes()).into())
}

/// The libraries that the file's `DT_NEEDED` entries name.
fn needed(bytes: &[u8]) -> Option<Vec<String>> {
    use object::read::elf::{Dyn, FileHeader};
    let header = object::elf::FileHeader64::<object::NativeEndian>::parse(bytes).ok()?;
    let endian = object::NativeEndian;
    let sections = header.sections(endian, bytes).ok()?;
    let (entries, link) = sections.dynamic(endian, bytes).ok()??;
    let strings = sections.strings(endian, bytes, link).ok()?;
    let names = entries
        .iter()
        .filter(|entry| entry.d_tag(endian) == object::elf::DT_NEEDED)
        .filter_map(|entry| entry.string(endian, strings).ok());
    Some(names.map(|name| String::from_utf8_lossy(name).into()).collect())
}

fn functions(file: &object::File<'_>) -> Value {
    let defined = file
        .symbols()
        .chain(file.dynamic_symbols())
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    let by_address =
        BTreeMap::from_iter(defined.filter(|symbol| symbol.size() > 0).map(|symbol| (symbol.address(), symbol)));
    let mut refused = BTreeMap::<String, u64>::new();
    for (&address, symbol) in &by_address {
        let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok());
        let code =
            section.and_then(|section| section.data().ok()?.get(address.checked_sub(section.address())? as usize..));
        let refusal = hook::obstacle_in(
            code.unwrap_or_default(),
            Function { address: address as usize, size: symbol.size() as usize },
        );
        if let Some(refusal) = refusal {
            *refused.entry(refusal.to_string()).or_default() += 1;
        }
    }
    json!({
        "defined": by_address.len(),
        "patchable": by_address.len() as u64 - refused.values().sum::<u64>(),
        "not_patchable": Value::from_iter(refused.iter().map(|(reason, count)| format!("{count} because {reason}"))),
        "imported": file.dynamic_symbols().filter(|symbol| symbol.is_undefined() && symbol.kind() == SymbolKind::Text).count(),
    })
}

pub fn facts(path: &Path) -> anyhow::Result<Value> {
    let path = find(path);
    ensure!(path.metadata()?.is_file(), "it is not a file");
    let bytes = std::fs::read(&path)?;
    let obstacle = obstacle(rustix::fs::CWD, &CString::new(path.as_os_str().as_bytes())?)?;
    let libraries = needed(&bytes).unwrap_or_default();
    // A shared library names no interpreter, and so looks like a static program.
    let obstacle = obstacle.filter(|obstacle| *obstacle != Obstacle::Static || libraries.is_empty());
    let mut facts = json!({"path": path.to_string_lossy(), "tracing": {"works": obstacle.is_none(), "reason": obstacle.as_ref().map(ToString::to_string)}});
    if let Some(line) = bytes.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next()) {
        facts["linkage"] = format!("a script, run by {}", String::from_utf8_lossy(line).trim()).into();
        return Ok(facts);
    } else if obstacle == Some(Obstacle::Foreign) {
        return Ok(facts);
    }
    let file = object::File::parse(&*bytes).ok().context("it is neither an ELF program nor a script")?;
    let links = |start: &str| libraries.iter().any(|name| name.starts_with(start));
    let defines = |name: &str| {
        file.symbols().chain(file.dynamic_symbols()).any(|symbol| symbol.is_definition() && symbol.name() == Ok(name))
    };
    let known =
        ALLOCATORS.into_iter().find(|&(_, library, symbol)| links(library) || defines(symbol)).map(|(name, ..)| name);
    let names_driver = || {
        file.section_by_name(".rodata")
            .and_then(|data| data.data().ok())
            .is_some_and(|data| data.windows(12).any(|text| text == b"libcuda.so.1"))
    };
    facts["linkage"] = if obstacle == Some(Obstacle::Static) { "static" } else { "dynamic" }.into();
    facts["allocator"] =
        known.unwrap_or(if defines("malloc") && !libraries.is_empty() { "its own" } else { "libc's" }).into();
    facts["cuda"] = match () {
        () if links("libcudart") => "the shared runtime".into(),
        () if links("libcuda.so") => "the driver".into(),
        () if defines("cudaMalloc") || file.section_by_name(".nv_fatbin").is_some() => {
            "a static runtime, which needs CUDA_HOOK_MODE=patch".into()
        }
        () if names_driver() => "it may open the driver itself, which needs CUDA_HOOK_MODE=patch".into(),
        () => Value::Null,
    };
    facts["libraries"] = libraries.into();
    let build_id =
        file.build_id().ok().flatten().map(|id| String::from_iter(id.iter().map(|byte| format!("{byte:02x}"))));
    facts["symbols"] = json!({"stripped": file.symbol_table().is_none(), "debug_information": file.has_debug_symbols(), "build_id": build_id});
    facts["functions"] = functions(&file);
    Ok(facts)
}
