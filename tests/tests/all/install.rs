//! One `cargo install`, away from the checkout, is enough to record a program and read its trace.

use std::process::Command;

use inject_tests::*;

/// Copies the checkout's files, committed or not, into a new repository named `copy`.
const COPY: &str = r#"mkdir copy
    git -C "$0" ls-files -z --cached --others --exclude-standard | tar -C "$0" --null --ignore-failed-read -T - -c | tar -C copy -x
    git -C copy init -q; git -C copy add -A; git -C copy -c user.name=test -c user.email=test@example.invalid commit -qm copy"#;

fn cargo(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = sandbox.shell(script);
    // To save time, this debug build shares its dependencies with the tests' own. The agent is still optimised.
    command.env("CARGO_BUILD_BUILD_DIR", release("..").canonicalize().unwrap());
    command.env("CARGO_TARGET_DIR", sandbox.path("built")).env("CARGO_PROFILE_DEV_DEBUG", "0");
    command
}

fn check_installed(sandbox: &Sandbox, root: &str) {
    let job = format!(
        "{root}/bin/inject-run -q -o {root}/run ./leaks
        LD_PRELOAD=$({root}/bin/inject-run --agent-path) INJECT_OUTPUT={root}/bare ./leaks
        for trace in run bare; do {root}/bin/inject-report {root}/$trace | grep -c 'still held 2.9 MiB in 30 blocks'; done"
    );
    assert_eq!(sandbox.shell(&job).run().quiet(), "1\n1\n");
}

#[test]
#[ignore = "needs git and several minutes: scripts/test runs it"]
fn from_a_git_url_and_from_packaged_crates() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.shell(COPY).arg(source("..")).run().success();
    let from_git = "cargo install --debug --locked --root from-git --git file://$PWD/copy inject-run";
    cargo(&sandbox, from_git).run().success();
    // The patches stand in for a registry that has the packages.
    let from_crates = "parts=(hook trace protocol agent preload report)
        (cd copy; cargo package --no-verify ${parts[@]/#/-p inject-} -p inject-run)
        rm -rf copy; mkdir crates; for file in built/package/*.crate; do tar -C crates -xzf $file; done
        for name in ${parts[@]}; do
            patches+=(--config \"patch.crates-io.inject-$name.path='$(echo $PWD/crates/inject-$name-*)'\")
        done
        cargo install --debug --root from-crates --path crates/inject-run-* \"${patches[@]}\"
        rm -rf crates built";
    cargo(&sandbox, from_crates).run().success();
    check_installed(&sandbox, "from-git");
    check_installed(&sandbox, "from-crates");
}

#[test]
#[ignore = "needs a build without RUSTFLAGS: scripts/test runs it"]
fn a_plain_release_build_compiles_the_agent_once() {
    // A separate build of the agent would have other features, and so other bytes.
    Sandbox::default().shell("cmp $(inject-run --agent-path) \"$0\"").arg(release("libagent.so")).run().quiet();
}
