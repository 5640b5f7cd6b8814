//! Debian's programs, beside Valgrind.

use super::*;

/// The blocks that memcheck finds lost, directly or not.
fn lost_by_valgrind(sandbox: &Sandbox, words: &[&str]) -> u64 {
    let options =
        ["valgrind", "--leak-check=full", "--undef-value-errors=no", "--run-libc-freeres=no", "--run-cxx-freeres=no"];
    let said = sandbox.command(&[&options, words].concat()).env("HOME", sandbox.path("")).run().success().stderr;
    assert!(said.contains("HEAP SUMMARY"), "{said}");
    let blocks = |kind: &str| {
        let line = said.lines().find_map(|line| line.split_once(kind))?.1;
        line.split(' ').nth(3)?.replace(',', "").parse::<u64>().ok()
    };
    ["definitely lost: ", "indirectly lost: "].into_iter().filter_map(blocks).sum()
}

#[test]
#[ignore = "needs Valgrind: scripts/test runs it"]
fn the_blocks_that_real_programs_lose_are_valgrinds() {
    let sandbox = Sandbox::default();
    sandbox.shell("seq 100 >numbers; echo 'int main() { return 0; }' >empty.c; cc -S empty.c; cc -c empty.s; git init -q notes; printf 'all:\\n' >Makefile").run().success();
    let commands = [
        "git -C notes status --short",
        "sqlite3 :memory: .databases",
        "ls -l notes",
        "find notes -name HEAD",
        "grep -c 1 numbers",
        "sed -n s/9/x/p numbers",
        "sort -r numbers",
        "tar cf archive numbers",
        "diff numbers numbers",
        "xz -kf numbers",
        "make -s",
        "perl -e print(1)",
        "as empty.s -o other.o",
        "objdump -d empty.o",
        "openssl sha256 numbers",
    ];
    let mut leaky = 0;
    for command in commands {
        let words = Vec::from_iter(command.split(' '));
        sandbox.launch(&[&["--leaks"], &words[..]].concat()).env("HOME", sandbox.path("")).run().success();
        let leaks = leaks_of(&sandbox);
        let ours = integer(&leaks["lost_blocks"]) + integer(&leaks["indirectly_lost_blocks"]);
        let theirs = lost_by_valgrind(&sandbox, &words);
        println!("{command}: {ours}, and {theirs} by Valgrind");
        assert_eq!(ours, theirs, "{command}");
        leaky += usize::from(ours > 0);
    }
    assert!(leaky >= 2);
}
