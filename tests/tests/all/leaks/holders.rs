//! Who keeps what is not lost.

use super::*;

/// Each part's depth, its field or type, and its count.
fn parts(holder: &Value, key: &str) -> Vec<Value> {
    items(&holder["parts"]).iter().map(|part| json!([part["depth"], part[key], part["count"]])).collect()
}

#[test]
fn a_global_has_its_line_and_the_fields_that_lead_to_its_blocks() {
    let sandbox = with_programs(&["sessions.c"]);
    let leaks = scan(&sandbox, &["./sessions"]);
    let own = |holder: &Value| json!([holder["name"], holder["retained_bytes"], holder["retained_blocks"]]);
    let all = Value::from_iter(items(&leaks["holders"]).iter().map(own));
    assert_eq!(all, json!([["session_cache", 20_008_192, 20_001], ["io_buffer", 5_000_000, 1]]));
    let first = &leaks["holders"][0];
    assert_eq!(
        parts(first, "field"),
        [json!([0, ".buckets", 1]), json!([1, "[]", 10_000]), json!([2, ".data", 10_000])]
    );
    assert_eq!(caller(&first["parts"][2]), "remember");
    let sentence = "session_cache (sessions.c:16) keeps 19.1 MiB in 20,001 blocks";
    assert!(sandbox.report(&[]).contains(sentence));
    let summary = sandbox.command(&["inject-run", "-o", "other", "--leaks", "./sessions"]).run().success().stderr;
    assert!(summary.contains(sentence), "{summary}");
}

#[test]
fn blocks_from_one_stack_are_one_part_whichever_thread_made_them() {
    let sandbox = with_programs(&["shared.c"]);
    let holder = scan(&sandbox, &["./shared"])["holders"][0].take();
    assert_eq!(parts(&holder, "field"), [json!([0, "[]", 400])], "{holder}");
}

#[test]
fn a_container_is_seen_before_its_destructor_empties_it() {
    let sandbox = with_programs(&["containers.cpp"]);
    let holder = scan(&sandbox, &["./containers"])["holders"][0].take();
    assert_eq!(json!([holder["name"], holder["retained_blocks"]]), json!(["shop::catalogue", 2001]));
    assert!(parts(&holder, "field").contains(&json!([0, ".index", 1])), "{holder}");
}

#[test]
fn threads_and_libraries_are_holders_too() {
    let sandbox = with_programs(&["libstate.c", "roots.c"]);
    let leaks = scan(&sandbox, &["./roots", "./libstate.so"]);
    let name = |bytes: u64| {
        let holder =
            items(&leaks["holders"]).iter().find(|holder| integer(&holder["retained_bytes"]) / 1000 == bytes / 1000);
        holder.unwrap_or_else(|| panic!("{leaks}"))["name"].as_str().unwrap()
    };
    assert!(name(1_600_000).starts_with("the thread-local data of") && name(300_000).starts_with("the stack of"));
    assert_eq!(name(400_000), "state");
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn pythons_holders_have_pythons_names_and_types() {
    let sandbox = Sandbox::default();
    let program = source("programs/python/holds.py");
    for python in crate::python::every_python() {
        let leaks = scan(&sandbox, &["--python-objects", &python, program.to_str().unwrap()]);
        let holder = &leaks["holders"][0];
        assert_eq!(holder["name"], "__main__.cache.entries", "{python}");
        assert!((10_000_000..12_500_000).contains(&integer(&holder["retained_bytes"])), "{python}: {holder}");
        // A stale pointer elsewhere takes a few objects out of their part.
        let has =
            |name: &str| parts(holder, "python_type").iter().any(|part| part[1] == name && integer(&part[2]) > 4500);
        assert!(holder["parts"][0]["python_type"] == "dict" && has("Entry") && has("bytes"), "{python}: {holder}");
        assert!(items(&leaks["holders"]).iter().any(|holder| holder["name"] == "__main__.recent"), "{python}: {leaks}");
        let blobs = &leaks["holders"][1];
        assert!(
            blobs["name"] == "__main__.blobs" && integer(&blobs["retained_bytes"]) > 3_000_000,
            "{python}: {blobs}"
        );
    }
}
