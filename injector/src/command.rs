//! Runs a program under the agent, from Rust.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::{env, io};

use agent::{Events, Record};
use protocol::settings::Settings;

use crate::capture::Capture;
use crate::child::Child;
use crate::launch::exec::{Exec, Injection};
use crate::launch::library;
use crate::launch::program::Program;
use crate::records::Delivery;
use crate::run::{Outcome, Run};

/// A program to run under the agent. It is built up as a [`std::process::Command`] is.
///
/// ```
/// use inject_run::{Command, Event, Events};
///
/// let mut bytes = 0;
/// let outcome = Command::new("ls").arg("/").events(Events::ALLOC).run(|record| {
///     if let Event::Alloc { size, .. } = record.event {
///         bytes += size;
///     }
/// })?;
/// assert!(outcome.status.success() && outcome.warnings.is_empty() && bytes > 0);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Command {
    words: Vec<OsString>,
    variables: BTreeMap<OsString, OsString>,
    directory: Option<PathBuf>,
    stdin: Option<Stdio>,
    stdout: Option<Stdio>,
    stderr: Option<Stdio>,
    delivery: Delivery,
    trace: Option<PathBuf>,
}

impl Command {
    /// A command that inherits the environment, the working directory and the standard streams.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            words: vec![program.as_ref().into()],
            variables: env::vars_os().collect(),
            directory: None,
            stdin: None,
            stdout: None,
            stderr: None,
            delivery: Delivery::default(),
            trace: None,
        }
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.words.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Sets an environment variable. Those that start with `INJECT_` are also settings of the recording.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.variables.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Removes an environment variable.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.variables.remove(name.as_ref());
        self
    }

    /// Removes all environment variables.
    pub fn env_clear(&mut self) -> &mut Self {
        self.variables.clear();
        self
    }

    /// Sets the working directory. A relative path to the program still starts at the caller's.
    pub fn current_dir(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.directory = Some(folder.as_ref().into());
        self
    }

    /// Sets the standard input, for the next run.
    pub fn stdin(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.stdin = Some(stream.into());
        self
    }

    /// Sets the standard output, for the next run.
    pub fn stdout(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.stdout = Some(stream.into());
        self
    }

    /// Sets the standard error, for the next run.
    pub fn stderr(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.stderr = Some(stream.into());
        self
    }

    /// Sets the events that the callback gets. The default is all of them. The variable `INJECT_FUNCTION` chooses
    /// the functions.
    pub fn events(&mut self, events: Events) -> &mut Self {
        self.delivery.events = events;
        self
    }

    /// Sets whether allocations and mappings come with their call stack, in [`Record::stack`]. The default is no.
    ///
    /// Each frame has its function, and its file and line where there is debug information. The variable
    /// `INJECT_STACK_DEPTH` limits their number.
    pub fn stacks(&mut self, wanted: bool) -> &mut Self {
        self.delivery.with_stacks = wanted;
        self
    }

    /// Keeps the trace, with its call stacks, in a folder that is new or empty.
    pub fn trace(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.trace = Some(folder.as_ref().into());
        self
    }

    fn settings(&self) -> io::Result<Settings> {
        let families =
            [(Events::HEAP, "heap"), (Events::MAPPINGS, "map"), (Events::MODULES, "module"), (Events::GPU, "gpu")];
        let wanted: Vec<_> = families
            .iter()
            .filter(|(family, _)| family.intersects(self.delivery.events))
            .map(|&(_, name)| name)
            .collect();
        let mut settings = Settings::default();
        settings.set("AGGREGATE", b"no").map_err(io::Error::other)?;
        if self.trace.is_none() {
            // Nobody else will read the trace, so it needs only what the callback gets.
            let list = if wanted.is_empty() { "none".into() } else { wanted.join(",") };
            settings.set("EVENTS", list.as_bytes()).map_err(io::Error::other)?;
            if !self.delivery.with_stacks {
                settings.set("STACK_DEPTH", b"0").map_err(io::Error::other)?;
            }
        }
        match settings.fill_from(|name| Some(self.variables.get(OsStr::new(name))?.as_bytes())).pop() {
            Some(error) => Err(io::Error::new(io::ErrorKind::InvalidInput, error)),
            None => Ok(settings),
        }
    }

    fn find_program(&self) -> io::Result<Program> {
        let search_path = self.variables.get(OsStr::new("PATH")).map(OsString::as_os_str);
        let mut program =
            Program::find(&self.words[0], search_path).map_err(|error| io::Error::new(error.cause.kind(), error))?;
        // The child changes its directory before the exec.
        let absolute = std::path::absolute(OsStr::from_bytes(program.path.as_bytes()))?;
        program.path = CString::new(absolute.as_os_str().as_bytes())?;
        Ok(program)
    }

    fn start_process(&mut self, run: &Run) -> io::Result<process::Child> {
        let entry =
            |(name, value): (&OsString, &OsString)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat());
        let variables = self.variables.iter().map(entry).collect::<Result<_, _>>()?;
        let agent = library::unpack(&run.settings).map_err(|error| io::Error::other(format!("{error:#}")))?;
        let injection = Injection { agent: &agent, settings: &run.settings, folder: &run.folder };
        let exec = Exec::new(&run.program, &self.words, variables, injection)?;
        let mut command = process::Command::new(&self.words[0]);
        command.stdin(self.stdin.take().unwrap_or_else(Stdio::inherit));
        command.stdout(self.stdout.take().unwrap_or_else(Stdio::inherit));
        command.stderr(self.stderr.take().unwrap_or_else(Stdio::inherit));
        if let Some(directory) = &self.directory {
            command.current_dir(directory);
        }
        // SAFETY: the closure only execs, which is safe after a fork.
        unsafe { command.pre_exec(move || Err(exec.run())) }.spawn()
    }

    fn start(&mut self) -> io::Result<(Run, process::Child)> {
        let settings = self.settings()?;
        let run = Run::prepare(self.find_program()?, settings, self.delivery, self.trace.as_deref())?;
        let process = self.start_process(&run).inspect_err(|_| run.folder.abandon())?;
        Ok((run, process))
    }

    /// Runs the program to its end, and meanwhile calls `callback` for its events and its descendants'.
    ///
    /// Events come in time order. A slow callback does not hold the program up.
    ///
    /// A piped stdin is closed at once. A piped stdout or stderr is collected in the [`Outcome`]. To talk to the
    /// program while it runs, use [`spawn`](Self::spawn).
    ///
    /// ```
    /// let outcome = inject_run::Command::new("echo").arg("hello").stdout(std::process::Stdio::piped()).run(|_| {})?;
    /// assert_eq!(outcome.stdout, b"hello\n");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn run(&mut self, callback: impl FnMut(Record)) -> io::Result<Outcome> {
        let (run, mut process) = self.start()?;
        drop(process.stdin.take());
        let capture = Capture::start(process.stdout.take(), process.stderr.take())?;
        let outcome = run.follow(process.id(), || process.try_wait(), callback)?;
        Ok(capture.finish(outcome))
    }

    /// Starts the program and returns at once. A background thread calls `callback` as [`run`](Self::run) does.
    ///
    /// ```
    /// use inject_run::{Command, Events};
    ///
    /// let (sender, records) = std::sync::mpsc::channel();
    /// let mut child = Command::new("sleep").arg("600").events(Events::MODULES).spawn(move |record| {
    ///     let _ = sender.send(record);
    /// })?;
    /// assert_eq!(records.recv().unwrap().pid, child.id());
    /// child.kill()?;
    /// assert!(!child.wait()?.status.success());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn spawn(&mut self, callback: impl FnMut(Record) + Send + 'static) -> io::Result<Child> {
        let (run, process) = self.start()?;
        Child::follow(run, process, callback)
    }
}
