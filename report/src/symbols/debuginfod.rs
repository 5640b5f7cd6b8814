//! Fetches debug files from debuginfod servers, into the cache that gdb uses. `curl` makes the requests.

use std::fs::{self, DirBuilder, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use protocol::symbols::debug_files::{debuginfod_cache, hex};

use super::files::ElfFile;
use crate::words::{printable, shortened, size};

/// Unless `DEBUGINFOD_TIMEOUT` says otherwise, a server is given up when it sends too little for this many seconds.
const TIMEOUT_S: u64 = 30;
/// It must send this much in that time.
const LEAST_BYTES: u64 = 100 << 10;
/// An empty file in the cache says that no server had it. gdb believes that for this long.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
/// curl's exit statuses for a file that is not there or is too large, which are no fault of the server's.
const CURL_NO_LOCAL_FILE: i32 = 37;
const CURL_TOO_LARGE: i32 = 63;

/// The servers that `DEBUGINFOD_URLS` names.
pub struct Debuginfod {
    /// Those that have not failed yet.
    urls: Mutex<Vec<String>>,
    server_count: usize,
    cache: PathBuf,
    /// curl's options for the limits of time and size.
    limits: Vec<String>,
}

/// Why a server has sent no file.
enum Failure {
    NotThere,
    OfFile(String),
    OfServer(String),
}

/// Runs a download, and after a second says on stderr that it is under way. A terminal also shows how far it has come.
fn with_progress(name: &str, file: &File, download: impl FnOnce() -> io::Result<Output>) -> io::Result<Output> {
    let (running, ended) = mpsc::channel::<()>();
    let show = move || {
        let is_running =
            |milliseconds| ended.recv_timeout(Duration::from_millis(milliseconds)) == Err(RecvTimeoutError::Timeout);
        let mut out = io::stderr();
        if !is_running(1000) {
            return Ok(());
        }
        if !out.is_terminal() {
            return writeln!(out, "downloading the debug file of {name}");
        }
        while is_running(100) {
            write!(out, "\r\x1b[Kdownloading the debug file of {name}: {}", size(file.metadata()?.len()))?;
        }
        write!(out, "\r\x1b[K")
    };
    std::thread::scope(|scope| {
        scope.spawn(show);
        let output = download();
        drop(running);
        output
    })
}

impl Debuginfod {
    /// The servers and limits that the environment gives, if it names any server.
    pub fn from_environment() -> Option<Arc<Self>> {
        let variable = |name: &str| std::env::var(name).ok();
        let number = |name: &str| variable(name)?.trim().parse::<i64>().ok();
        let positive = |number: i64| u64::try_from(number).ok().filter(|&number| number > 0);
        // Newer clients also take policies for signatures in this list.
        let urls = variable("DEBUGINFOD_URLS")?;
        let urls = urls.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let urls = Vec::from_iter(urls.map(|url| url.trim_end_matches('/').to_owned()));
        let timeout_s = number("DEBUGINFOD_TIMEOUT").map_or(Some(TIMEOUT_S), positive);
        let limits = [
            ("--connect-timeout", timeout_s),
            ("--speed-time", timeout_s),
            ("--speed-limit", timeout_s.map(|seconds| LEAST_BYTES.div_ceil(seconds))),
            ("--max-time", number("DEBUGINFOD_MAXTIME").and_then(positive)),
            ("--max-filesize", number("DEBUGINFOD_MAXSIZE").and_then(positive)),
        ];
        let limits = limits.into_iter().filter_map(|(option, value)| Some([option.into(), value?.to_string()]));
        let cache = debuginfod_cache(|name| std::env::var_os(name)).filter(|_| !urls.is_empty())?;
        Some(Arc::new(Self { server_count: urls.len(), urls: urls.into(), cache, limits: limits.flatten().collect() }))
    }

    /// Downloads a file from one server to `path`, which appears only if the file is whole and has the build ID.
    fn download(&self, server: &str, build_id: &[u8], name: &str, path: &Path) -> Result<ElfFile, Failure> {
        let in_cache =
            |error: io::Error| Failure::OfServer(format!("cannot write in {}: {error}", self.cache.display()));
        let folder = path.parent().unwrap_or(path);
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(in_cache)?;
        let part = tempfile::NamedTempFile::new_in(folder).map_err(in_cache)?;
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--fail", "--silent", "--show-error", "--globoff", "--location", "--compressed"])
            .args(["--proto", "=http,https,file", "--proto-redir", "=http,https", "--write-out", "%{http_code}"])
            .args(&self.limits)
            .args(["--url", &format!("{server}/buildid/{}/debuginfo", hex(build_id)), "--output"])
            .arg(part.path())
            .stdin(Stdio::null());
        let output = with_progress(name, part.as_file(), || curl.output())
            .map_err(|error| Failure::OfServer(format!("cannot run curl: {error}")))?;
        match output.status.code() {
            Some(0) => {}
            Some(CURL_TOO_LARGE) => return Err(Failure::OfFile("it is larger than DEBUGINFOD_MAXSIZE".into())),
            status if status == Some(CURL_NO_LOCAL_FILE) || output.stdout == b"404" => return Err(Failure::NotThere),
            _ => return Err(Failure::OfServer(printable(output.stderr.trim_ascii()))),
        }
        let file = ElfFile::open(part.path().into()).ok().filter(|file| file.elf().build_id() == build_id);
        let file = file.ok_or_else(|| Failure::OfFile("what came is not a file with its build ID".into()))?;
        part.persist(path).map_err(|error| in_cache(error.error))?;
        Ok(ElfFile { path: path.into(), ..file })
    }

    /// The debug file with a build ID, from the first server that has it. `module` is what to call it.
    pub(super) fn fetch(&self, build_id: &[u8], module: &Path, warnings: &mut Vec<String>) -> Option<ElfFile> {
        let path = self.cache.join(hex(build_id)).join("debuginfo");
        let is_recent =
            |file: &fs::Metadata| file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MISS_LIFETIME));
        if build_id.is_empty() || fs::metadata(&path).is_ok_and(|file| file.len() == 0 && is_recent(&file)) {
            return None;
        }
        let name = shortened(module.file_name()?.as_encoded_bytes(), 40);
        let mut urls = self.urls.lock().unwrap_or_else(PoisonError::into_inner);
        let mut is_nowhere = urls.len() == self.server_count;
        for server in urls.clone() {
            match self.download(&server, build_id, &name, &path) {
                Ok(file) => return Some(file),
                Err(Failure::NotThere) => continue,
                Err(Failure::OfFile(why)) => warnings.push(format!("no debug file for {name} from {server}: {why}")),
                Err(Failure::OfServer(why)) => {
                    warnings.push(format!("no debug files from {server}: {why}"));
                    urls.retain(|other| *other != server);
                }
            }
            is_nowhere = false;
        }
        if is_nowhere && !fs::metadata(&path).is_ok_and(|file| file.len() > 0) {
            let _ = File::create(&path);
        }
        None
    }
}
