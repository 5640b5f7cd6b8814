//! `inject-report --live`, in tmux.

use std::time::{Duration, Instant};

use super::*;

/// A terminal of 80 by 24, in a tmux server of its own.
struct Terminal<'a> {
    sandbox: &'a Sandbox,
    _server: Running,
}

impl<'a> Terminal<'a> {
    /// Runs a command. When that has ended, the screen has its status, and whether the terminal's settings are as before.
    fn open(sandbox: &'a Sandbox, command: &str) -> Self {
        let server = sandbox.command(&["tmux", "-u", "-D", "-f", "/dev/null", "-S", "tmux"]).start();
        wait_until(|| sandbox.path("tmux").exists());
        let terminal = Self { sandbox, _server: server };
        let script = format!(
            "before=$(stty -g); {command}; status=$?
            [ $(stty -g) = $before ] && echo \"status $status, and the terminal is as it was\"; read line"
        );
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", &script]);
        terminal
    }

    #[track_caller]
    fn tmux(&self, words: &[&str]) -> String {
        self.sandbox.command(&[&["tmux", "-u", "-N", "-S", "tmux"], words].concat()).run().success().stdout
    }

    fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    /// The first screen that passes a test.
    #[track_caller]
    fn screen_when(&self, test: impl Fn(&str) -> bool) -> String {
        let start = Instant::now();
        loop {
            let screen = self.tmux(&["capture-pane", "-p"]);
            if test(&screen) {
                return screen;
            }
            assert!(start.elapsed() < Duration::from_secs(60), "the screen stays so:\n{screen}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        self.screen_when(|screen| screen.contains(text))
    }

    /// Waits until the table lists just these functions, in this order.
    #[track_caller]
    fn wait_for_stacks(&self, functions: &[&str]) -> String {
        self.screen_when(|screen| {
            let rows = screen.lines().filter_map(|line| line.split_once(" obedient.c:"));
            rows.filter_map(|(start, _)| start.rsplit(' ').next()).eq(functions.iter().copied())
        })
    }

    fn has_colours(&self) -> bool {
        let screen = self.tmux(&["capture-pane", "-p", "-e"]);
        ["[35m", "[36m", "[38;"].iter().any(|code| screen.contains(code))
    }
}

#[test]
#[ignore = "needs tmux: scripts/test runs it"]
fn stacks_can_be_sorted_filtered_opened_and_narrowed_to_a_process() {
    let service = Service::start(&[]);
    let terminal = Terminal::open(&service.sandbox, "env -u NO_COLOR inject-report trace --live");
    terminal.wait_for_stacks(&["load_settings"]);
    service.ask("cs");
    terminal.wait_for("in 2,101 blocks");
    let screen = terminal.wait_for_stacks(&["fill_cache", "open_session", "load_settings"]);
    assert!(["976.6 KiB", "RSS", "running", "q quit"].iter().all(|text| screen.contains(text)), "{screen}");
    assert!(terminal.has_colours());

    terminal.press(&["s"]);
    terminal.wait_for_stacks(&["open_session", "fill_cache", "load_settings"]);
    terminal.press(&["/", "CACHE", "Enter"]);
    terminal.wait_for_stacks(&["fill_cache"]);
    terminal.press(&["Enter"]);
    let screen = terminal.wait_for("malloc(10000)");
    assert!(screen.contains("976.6 KiB in 100 blocks") && screen.contains("1 main"), "{screen}");
    terminal.press(&["Left", "Left", "1"]);

    service.ask("w");
    terminal.wait_for_stacks(&["make_workspace", "fill_cache", "open_session", "load_settings"]);
    terminal.press(&["p"]);
    terminal.wait_for("all running processes");
    terminal.press(&["Down", "Enter"]);
    assert!(terminal.wait_for_stacks(&["make_workspace"]).contains(&format!("pid {}", service.printed("worker"))));

    terminal.press(&["q"]);
    terminal.wait_for("status 0, and the terminal is as it was");
}

#[test]
#[ignore = "needs tmux: scripts/test runs it"]
fn a_mark_leaves_only_what_is_allocated_later_and_still_held() {
    for options in WITH_AND_WITHOUT_AGGREGATE {
        let mut service = Service::start(options);
        {
            let terminal = Terminal::open(&service.sandbox, "inject-report trace --live");
            service.ask("cs");
            terminal.wait_for("in 2,101 blocks");
            terminal.press(&["m"]);
            terminal.wait_for("since the mark at");
            terminal.wait_for_stacks(&[]);
            service.ask("cs");
            terminal.wait_for("in 2,100 blocks");
            service.ask("e");
            assert!(terminal.wait_for_stacks(&["open_session"]).contains("97.7 KiB in 2,000 blocks"));
            terminal.press(&["Escape"]);
            terminal.wait_for("in 4,001 blocks");
            terminal.press(&["C-c"]);
            terminal.wait_for("status 0, and the terminal is as it was");
        }
        assert_eq!(service.stop(), "");
    }
}

#[test]
#[ignore = "needs tmux: scripts/test runs it"]
fn the_view_pauses_fits_a_new_size_and_does_without_colours() {
    let service = Service::start(&[]);
    let command = "NO_COLOR=1 sh -c 'echo $$ >viewer; exec inject-report trace --live'";
    let terminal = Terminal::open(&service.sandbox, command);
    terminal.wait_for_stacks(&["load_settings"]);
    assert!(!terminal.has_colours());

    // A board that is sorted anew shows that the pause has reached the reader.
    service.ask("cs");
    terminal.wait_for("in 2,101 blocks");
    terminal.press(&["Space", "2"]);
    assert!(terminal.wait_for_stacks(&["open_session", "fill_cache", "load_settings"]).contains("PAUSED"));
    service.ask("c");
    terminal.press(&["1"]);
    assert!(terminal.wait_for_stacks(&["fill_cache", "open_session", "load_settings"]).contains("in 2,101 blocks"));
    terminal.press(&["Space"]);
    terminal.wait_for("in 2,201 blocks");

    for (columns, rows) in [(140, 50), (60, 10)] {
        terminal.tmux(&["resize-window", "-x", &columns.to_string(), "-y", &rows.to_string()]);
        terminal.screen_when(|screen| {
            let lines = Vec::from_iter(screen.lines());
            lines.len() == rows && lines[0].len() == columns && lines[rows - 1].starts_with("Enter open")
        });
    }
    service.sandbox.shell("kill $(cat viewer)").run().quiet();
    terminal.wait_for("status 143, and the terminal is as it was");
}

#[test]
fn without_a_terminal_the_view_is_refused() {
    let service = Service::start(&[]);
    let refused = service.sandbox.command(&["inject-report", "trace", "--live"]).run();
    assert!(refused.status == 2 && refused.stderr.contains("needs a terminal"), "{refused:?}");
}

#[test]
#[ignore = "needs tmux: scripts/test runs it"]
fn an_attacher_shows_the_view_and_lets_go_when_that_is_left() {
    let sandbox = Sandbox::with(&["workloads/pauses.c"]);
    for options in [&[][..], &["--aggregate"]] {
        let program = sandbox.shell("exec ./pauses < <(echo; sleep 600)").start();
        program.wait_for("\n");
        let pid = program.pid().as_raw_pid();
        let _ = std::fs::remove_file(sandbox.path("tmux"));
        let command = format!("inject-run -o trace --overwrite {} --pid {pid} --live", options.concat());
        let terminal = Terminal::open(&sandbox, &command);
        terminal.wait_for("main pauses.c:");
        terminal.press(&["q"]);
        assert!(terminal.wait_for("status 0, and the terminal is as it was").contains("still held"));
        assert_eq!(sandbox.exact_summary()["processes"][0]["ending"], "let go");
        sandbox.launch(&["--pid", &pid.to_string(), "--live"]).run().says(125, "needs a terminal");
    }
}
