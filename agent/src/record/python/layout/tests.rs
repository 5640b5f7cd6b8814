//! Compares each layout with that version's own headers.

use std::fmt::Write as _;
use std::process::Command;

use super::*;

/// Pairs of an expression in C and the value that it must have.
fn claims(minor: u8, layout: &Layout) -> Vec<(String, usize)> {
    let at = |structure: &str, field: &str, offset: usize| (format!("offsetof({structure}, {field})"), offset);
    let by_version = |names: &[(u8, &'static str)]| names.iter().rfind(|(since, _)| minor >= *since).unwrap().1;
    let frame = by_version(&[(9, "PyFrameObject"), (11, "_PyInterpreterFrame")]);
    let mut all = vec![
        at(frame, by_version(&[(9, "f_back"), (11, "previous")]), layout.frame_previous),
        at(frame, by_version(&[(9, "f_code"), (13, "f_executable")]), layout.frame_code),
        at(frame, by_version(&[(9, "f_lasti"), (11, "prev_instr"), (13, "instr_ptr")]), layout.frame_position),
        at("PyCodeObject", "co_filename", layout.code_file),
        at("PyCodeObject", by_version(&[(9, "co_name"), (11, "co_qualname")]), layout.code_name),
        at("PyCodeObject", "co_firstlineno", layout.code_first_line),
        at("PyCodeObject", by_version(&[(9, "co_lnotab"), (10, "co_linetable")]), layout.code_lines),
        at("PyObject", "ob_type", layout.object_type()),
        at("PyVarObject", "ob_size", layout.object_bytes),
        at("PyTypeObject", "tp_name", layout.type_name()),
        at("PyTypeObject", "tp_dealloc", layout.type_dealloc()),
        at("PyBytesObject", "ob_sval", layout.after_hash()),
        at("PyASCIIObject", "length", layout.object_bytes),
        at("PyASCIIObject", "state", layout.after_hash()),
        at("PyUnicodeObject", "data", layout.compact_bytes),
        ("sizeof(PyASCIIObject)".into(), layout.ascii_bytes),
        ("*(unsigned *)&ascii.state".into(), 0b11_001 << layout.kind_bit),
    ];
    all.extend(layout.thread_id.map(|offset| at("PyThreadState", "thread_id", offset)));
    match layout.first_frame {
        FirstFrame::At(offset) => {
            all.push(at("PyThreadState", by_version(&[(9, "frame"), (13, "current_frame")]), offset))
        }
        FirstFrame::ThroughCFrame { cframe, frame } => {
            all.extend([at("PyThreadState", "cframe", cframe), at("_PyCFrame", "current_frame", frame)]);
        }
    }
    match layout.entries {
        Entries::EachFrame => {}
        Entries::CFrames { previous, is_entry } => {
            all.extend([at("_PyCFrame", "previous", previous), at(frame, "is_entry", is_entry)])
        }
        Entries::Shims => {
            let owner = by_version(&[(12, "FRAME_OWNED_BY_CSTACK"), (14, "FRAME_OWNED_BY_INTERPRETER")]);
            all.push((owner.into(), FIRST_SHIM_OWNER.into()));
        }
    }
    if let Position::Pointer(Bytecode { start, first_traceable, copies }) = layout.position {
        all.push(at(frame, "owner", layout.frame_owner));
        all.push(("FRAME_OWNED_BY_GENERATOR".into(), OWNED_BY_GENERATOR.into()));
        all.extend([
            at("PyCodeObject", "co_code_adaptive", start),
            at("PyCodeObject", "_co_firsttraceable", first_traceable),
        ]);
        if let Some((copies, index)) = copies {
            all.extend([
                at("PyCodeObject", "co_tlbc", copies),
                at(frame, "tlbc_index", index),
                at("_PyCodeArray", "entries", 8),
            ]);
        }
    }
    all
}

#[test]
#[ignore = "needs each Python's headers: scripts/test runs it"]
fn each_layout_is_that_of_its_headers() {
    let builds = (0..=u8::MAX).flat_map(|minor| [(minor, ""), (minor, "t")]);
    for (minor, suffix, layout) in builds.filter_map(|(minor, t)| Some((minor, t, Layout::of(minor, t == "t")?))) {
        let header = match minor {
            ..=10 => "frameobject.h",
            11..=13 => "internal/pycore_frame.h",
            _ => "internal/pycore_interpframe_structs.h",
        };
        let mut program = format!("#include <Python.h>\n#include <stddef.h>\n#include <{header}>\n");
        program += "PyASCIIObject ascii = {.state = {.kind = 1, .compact = 1, .ascii = 1}};\nint main(void) {\n";
        for (expression, value) in claims(minor, &layout) {
            writeln!(program, "if ({expression} != {value}) puts(\"{expression} is not {value}\");").unwrap();
        }
        program += "puts(\"checked\");}";
        let version = format!("3.{minor}{suffix}");
        let headers =
            format!("{}/../target/toolchains/python-{version}/include/python{version}", env!("CARGO_MANIFEST_DIR"));
        let script =
            r#"file=$(mktemp); trap 'rm $file' EXIT; echo "$1" | cc -DPy_BUILD_CORE -I "$0" -x c - -o $file && $file"#;
        let output = Command::new("bash").args(["-c", script, &headers, &program]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), "checked\n", "{version}");
    }
}
