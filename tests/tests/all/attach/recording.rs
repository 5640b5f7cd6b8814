//! What an attachment records, with each option, and what it leaves behind.

use serde_json::json;

use super::*;

#[test]
fn each_trace_has_just_its_own_time_and_the_process_is_left_as_it_was() {
    let (sandbox, mut service) = with_service("asked");
    service.ask("allocate 7001");
    let before = Belongings::of(service.pid());
    for (earlier, during, signal) in [(7001, 7002, Signal::INT), (7002, 7003, Signal::TERM)] {
        let mut attacher = attach(&sandbox, service.pid(), &[]);
        assert!(patched_bytes(service.pid()) > 0);
        service.ask(&format!("allocate {during}"));
        service.ask(&format!("free {earlier}"));
        attacher.signal(signal);
        attacher.finish().says(0, "attached");
        service.ask("allocate 7009");
        assert_eq!(Belongings::of(service.pid()), before);
        assert_eq!(patched_bytes(service.pid()), 0);

        let summary = sandbox.exact_summary();
        let [heap, process] = [&summary["heap"], &summary["processes"][0]];
        assert_eq!(json!([heap["allocations"], heap["leaked_bytes"]]), json!([1000, 1000 * during]));
        assert_eq!(heap["earlier_frees"], 1000);
        assert_eq!(summary["mapped"]["leaked_bytes"], during * rustix::param::page_size());
        assert_eq!(
            json!([process["pid"], process["attached"], process["ending"]]),
            json!([service.pid(), true, "let go"])
        );
        let stack = &sandbox.events(&format!("\"size\":{during},"))[0]["stack"];
        assert_eq!(json!([stack[0]["function"], stack[1]["function"]]), json!(["make_blocks", "main"]));
        assert!(integer(&process["rss"]["inherited_bytes"]) > integer(&process["rss"]["free_heap_bytes"]), "{process}");
        assert!(sandbox.report(&[]).contains("before attaching"));
        assert_eq!(fs::read_dir(sandbox.path("trace/live")).unwrap().count(), 0);
    }
}

#[test]
fn each_attachment_has_its_own_options() {
    let (sandbox, mut service) = with_service("asked");
    let mut record = |options: &[&str]| {
        let attacher = attach(&sandbox, service.pid(), options);
        ["churn 7001", "call 500", "thread 7002", "free 7002"].into_iter().for_each(|command| service.ask(command));
        let_go(attacher);
        assert_eq!(patched_bytes(service.pid()), 0, "{options:?}");
        sandbox.exact_summary()
    };
    let is_all = |summary: &serde_json::Value| (101_000..101_010).contains(&integer(&summary["heap"]["allocations"]));
    for _ in 0..2 {
        let sampled = record(&["--sample", "256K"]);
        let bytes = integer(&sampled["heap"]["bytes_allocated"]);
        assert!((600_000_000..800_000_000).contains(&bytes) && blocks(&sandbox, 7001) < 5000, "{bytes}");
        let traced = record(&["-F", "mix", "--stack-depth", "0"]);
        assert_eq!(json!([traced["functions"][0]["name"], traced["functions"][0]["calls"]]), json!(["mix", 500]));
        assert!(is_all(&traced) && traced["stacks"][0]["stack"] == json!([]), "{traced}");
        let aggregated = record(&["--aggregate"]);
        assert!(is_all(&aggregated) && aggregated["functions"] == json!([]), "{aggregated}");
        assert!(aggregated["processes"][0]["attached"] == true && aggregated["stacks"][0]["stack"] != json!([]));
        assert_eq!(record(&["--events", "map"])["heap"]["allocations"], 0);
    }
}

#[test]
fn as_many_functions_are_hooked_as_in_a_new_process() {
    let (sandbox, mut service) = with_service("restless");
    let options = ["-F", "*", "-F", "libc.so.6!str*", "-F", "libc.so.6!*dir*", "--events", "none"];
    sandbox.launch(&[&options[..], &["./restless", "child"]].concat()).run();
    let new = sandbox.summary();
    assert_eq!(attacher(&sandbox, service.pid(), &[&options[..], &["--duration", "1ms"]].concat()).run().status, 0);
    service.ask("");
    let running: serde_json::Value =
        serde_json::from_str(&sandbox.report(&["--format", "json", "--pid", &service.pid().to_string()])).unwrap();
    assert!(integer(&new["hooked_functions"]) > 50, "{new}");
    // What is found only when a function is called depends on what each process has done.
    let refused = |summary: &serde_json::Value| {
        let all = items(&summary["unhooked_functions"]).iter();
        Vec::from_iter(all.filter(|row| !row["reason"].to_string().contains("no duration")).cloned())
    };
    assert_eq!(refused(&running), refused(&new));
    assert!(integer(&running["hooked_functions"]) >= integer(&new["hooked_functions"]));
}

#[test]
fn children_are_followed_and_let_go() {
    let (sandbox, mut service) = with_service("asked");
    service.ask("fork 7001");
    let attacher = attach(&sandbox, service.pid(), &[]);
    service.ask("fork 7002");
    service.ask("spawn 7003");
    let_go(attacher);
    service.ask("spawn 7004");
    assert_eq!([7001, 7002, 7003, 7004].map(|size| blocks(&sandbox, size)), [0, 1000, 1000, 0]);
    let summary = sandbox.exact_summary();
    let processes = items(&summary["processes"]);
    assert_eq!(Vec::from_iter(processes.iter().map(|process| &process["attached"])), [true, false, false]);
    for process in processes {
        let pid = integer(&process["pid"]) as u32;
        assert_eq!(process["ending"], "let go");
        assert_eq!(patched_bytes(pid), 0);
        assert_eq!(Belongings::of(pid).files.iter().find(|path| path.contains("/trace/")), None);
    }
    let_go(attach(&sandbox, integer(&processes[2]["pid"]) as u32, &[]));
}

#[test]
fn it_ends_with_the_process_and_applies_budgets() {
    for (budget, status) in [("1M", 23), ("100M", 0)] {
        let (sandbox, mut service) = with_service("asked");
        let mut attacher = attach(&sandbox, service.pid(), &["--max-leaked", budget]);
        service.ask("allocate 7001");
        service.tell("exit 3");
        assert_eq!(attacher.finish().status, status);
        assert_eq!(sandbox.exact_summary()["processes"][0]["exit_code"], 3);
    }
}

#[test]
fn a_subscriber_is_called_until_it_is_let_go() {
    let (sandbox, mut service) = with_service("asked");
    sandbox.build("programs/attach/libannounces.c", &[]);
    for _ in 0..2 {
        let mut attacher = attach(&sandbox, service.pid(), &["--subscriber", "libannounces.so"]);
        service.tell("allocate 7003");
        assert_eq!([service.answer(), service.answer()], ["mapped", "ok"]);
        attacher.signal(Signal::INT);
        assert!(attacher.finish().success().stderr.contains("a subscriber has needed them"));
        service.ask("allocate 7003");
        assert_eq!(blocks(&sandbox, 7003), 1000);
    }
}

#[test]
fn a_duration_ends_the_recording_of_a_launched_program_which_goes_on() {
    let sandbox = Sandbox::with(&["programs/attach/asked.c"]);
    let mut service = Service::start(&mut sandbox.launch(&["--duration", "200ms", "./asked"]));
    wait_until(|| sandbox.summary()["processes"][0]["ending"] == "let go");
    ["churn 7001", "fork 7002", "spawn 7003"].into_iter().for_each(|command| service.ask(command));
    service.tell("exit 3");
    assert_eq!(service.child.wait().unwrap().code(), Some(3));
    let summary = sandbox.exact_summary();
    assert_eq!(json!([summary["heap"]["allocations"], items(&summary["processes"]).len()]), json!([0, 1]));
}

#[test]
fn a_duration_ends_all_threads_at_one_moment() {
    let sandbox = Sandbox::with(&["programs/attach/relay.c"]);
    for options in ["--quiet", "--aggregate"] {
        let mut service = Service::start(&mut sandbox.launch(&[options, "--duration", "300ms", "./relay"]));
        let report = || sandbox.command(&["inject-report", "trace", "--format", "json"]).run().stdout;
        wait_until(|| report().contains("\"let go\""));
        service.tell("");
        assert!(service.child.wait().unwrap().success());
        sandbox.exact_summary();
    }
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn gpu_memory_is_recorded() {
    let sandbox = crate::gpu::with_driver(crate::gpu::CUDA_13);
    sandbox.build("programs/attach/asked.c", &[]);
    let mut command = sandbox.command(&["bash", "-c", "LD_PRELOAD=./libcuda.so exec ./asked"]);
    let mut service = Service::start(&mut command);
    let mut allocate = |size| {
        service.tell(&format!("gpu {size}"));
        // The driver prints what it does.
        while !["ok", ""].contains(&&*service.answer()) {}
        service.pid()
    };
    let pid = allocate(7001);
    for size in [7002, 7003] {
        let attacher = attach(&sandbox, pid, &[]);
        allocate(size);
        let_go(attacher);
        assert_eq!(sandbox.exact_summary()["gpu"]["leaked_bytes"], size);
    }
}

#[test]
fn a_scan_follows_the_heap_from_before_attaching_back_to_a_name() {
    let (sandbox, mut service) = with_service("hoards");
    let attacher = attach(&sandbox, service.pid(), &["--leaks"]);
    service.ask("");
    let_go(attacher);
    service.ask("");
    let leaks = sandbox.exact_summary()["leaks"].take();
    let holder = &leaks["holders"][0];
    assert_eq!([&leaks["lost_bytes"], &holder["retained_bytes"]], [90_000, 700_000]);
    assert_eq!([&holder["name"], &holder["parts"][1]["field"]], ["server", ".slots"]);
}
