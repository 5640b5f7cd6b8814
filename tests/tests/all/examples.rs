//! The README's first steps. `subscribers` and `functions` run the other examples.

use std::fs;

use inject_tests::*;

/// Removes the process ID that ends the name of a default trace folder.
fn without_pid(line: &str) -> &str {
    if line.contains(" inject.leaky.") { line.trim_end_matches(|letter: char| letter.is_ascii_digit()) } else { line }
}

#[test]
fn the_readme_shows_the_real_output_for_its_leaky_program() {
    let readme = fs::read_to_string(source("../README.md")).unwrap();
    let block = readme.split_once("```console\n").unwrap().1.split_once("```").unwrap().0;
    let commands = Vec::from_iter(block.lines().filter_map(|line| line.strip_prefix("$ ")));
    let shown = Vec::from_iter(block.lines().filter(|line| !line.starts_with("$ ")).map(without_pid));

    let sandbox = Sandbox::default();
    fs::create_dir(sandbox.path("examples")).unwrap();
    fs::copy(source("../examples/leaky.c"), sandbox.path("examples/leaky.c")).unwrap();
    let printed = sandbox.shell(&commands.join("\n")).run().success().stderr;
    let in_checkout = printed.replace(sandbox.path("").canonicalize().unwrap().to_str().unwrap(), "/src/inject");
    assert_eq!(Vec::from_iter(in_checkout.lines().map(without_pid)), shown);

    let suggested = printed.rsplit_once("run: ").unwrap().1;
    assert!(sandbox.shell(suggested).run().quiet().contains("open_session at"));
}
