//! A trace's folder: the names of its files, and which run it belongs to.

use std::ffi::{CString, OsStr};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, OFlags};
use rustix::io;
use rustix::process::getcwd;

use crate::FORMAT_VERSION;
use crate::file::{File, check_size_limit, list, read_small};

const MANIFEST: &str = "manifest";
const LIVE: &str = "live";
const SIGNATURE: &str = "inject trace\n";

/// A number that no other process is likely to get.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u64::from_le_bytes(bytes) ^ crate::clock::wall_ns()
}

/// Where a process runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// One boot of one machine.
    pub boot: u32,
    /// One PID namespace there: within it, a process ID means one process.
    pub space: u32,
}

impl Place {
    /// The calling process's place. Without `/proc` it is random, so that it equals no other.
    pub fn here() -> Self {
        let boot = read_small(c"/proc/sys/kernel/random/boot_id", &mut [0; 64]).map(crc32fast::hash);
        let boot = boot.unwrap_or_else(|_| random() as u32);
        let namespace = fs::stat(c"/proc/self/ns/pid").map_or_else(|_| random(), |namespace| namespace.st_ino);
        Self { boot, space: boot ^ namespace as u32 }
    }
}

/// The name that an image's two files share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct ImageName {
    /// The [`Place::space`] of the process.
    pub space: u32,
    /// The process ID.
    pub pid: u32,
    /// How many images with this process ID came before.
    pub serial: u32,
}

impl ImageName {
    fn parse(file: &[u8], extension: &str) -> Option<Self> {
        let stem = str::from_utf8(file).ok()?.strip_suffix(extension)?;
        let mut parts = stem.split('-');
        let pid = parts.next()?.parse().ok()?;
        let name =
            Self { pid, space: u32::from_str_radix(parts.next()?, 16).ok()?, serial: parts.next()?.parse().ok()? };
        (name.to_string() == stem).then_some(name)
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{:08x}-{}", self.pid, self.space, self.serial)
    }
}

/// The paths of an image's files.
#[derive(Clone, Debug)]
pub struct ImageFiles {
    /// The file of its chunks.
    pub events: CString,
    /// The file of its rings, which is removed when it is sealed.
    pub rings: CString,
}

/// What a folder's manifest says.
#[derive(Debug, PartialEq)]
pub enum Manifest {
    /// The folder holds a trace.
    Sound {
        /// The trace's format.
        version: u16,
        /// The ID of the run that wrote it.
        run: u64,
    },
    /// It begins as a manifest does, but fails its checksum.
    Damaged,
    /// It is some other program's file.
    Foreign,
}

impl Manifest {
    fn text(version: u16, run: u64) -> String {
        let body = format!("{SIGNATURE}format {version}\nrun {run:016x}\n");
        format!("{body}crc {:08x}\n", crc32fast::hash(body.as_bytes()))
    }

    fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name));
        let sound = || {
            let version = field("format ")?.parse().ok()?;
            let run = u64::from_str_radix(field("run ")?, 16).ok()?;
            (text == Self::text(version, run)).then_some(Self::Sound { version, run })
        };
        sound().unwrap_or(if text.starts_with(SIGNATURE) { Self::Damaged } else { Self::Foreign })
    }
}

/// A trace's folder.
#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
}

impl Folder {
    /// The folder at `path`, wherever the working directory goes afterwards.
    pub fn new(path: &Path) -> io::Result<Self> {
        if path.is_absolute() {
            return Ok(Self { path: path.to_owned() });
        }
        Ok(Self { path: Path::new(OsStr::from_bytes(getcwd(Vec::new())?.as_bytes())).join(path) })
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Marks the folder as the trace of a run, in the current format.
    pub fn write_manifest(&self, run: u64) -> io::Result<()> {
        let path = self.path.join(MANIFEST);
        let text = Manifest::text(FORMAT_VERSION, run);
        check_size_limit(|| Ok(text.len() as u64))?;
        let manifest = File::open(&path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        io::write(manifest, text.as_bytes()).map(drop).inspect_err(|_| _ = fs::unlink(&path))
    }

    /// Removes the folder, if nothing was recorded in it.
    pub fn abandon(&self) {
        if self.images().is_ok_and(|images| images.is_empty()) {
            let _ = fs::unlink(self.path.join(MANIFEST));
            let _ = fs::rmdir(self.path.join(LIVE));
            let _ = fs::rmdir(&self.path);
        }
    }

    /// Deletes the trace's files, except the manifest.
    pub fn remove_records(&self) -> io::Result<()> {
        let _ = fs::unlink(self.path.join("names"));
        self.files_ending(".rank").into_iter().chain(self.totals()).try_for_each(fs::unlink)?;
        self.live_images().unwrap_or_default().into_iter().try_for_each(|name| fs::unlink(self.image(name).rings))?;
        self.images()?.into_iter().try_for_each(|name| fs::unlink(self.image(name).events))
    }

    fn files_ending(&self, ending: &str) -> Vec<PathBuf> {
        let mut names = list(&self.path).unwrap_or_default();
        names.retain(|name| name.to_bytes().ends_with(ending.as_bytes()) && name.to_bytes()[0].is_ascii_digit());
        names.sort();
        names.iter().map(|name| self.path.join(OsStr::from_bytes(name.to_bytes()))).collect()
    }

    pub(crate) fn totals(&self) -> Vec<PathBuf> {
        self.files_ending(".totals")
    }

    /// For a launcher that adds events up: the folder that they pass through, and the file for its totals.
    pub fn for_totals(&self) -> (Self, PathBuf) {
        let name = format!("{}-{:08x}", rustix::process::getpid().as_raw_pid(), Place::here().space);
        (Self { path: self.live().join(&name) }, self.path.join(name + ".totals"))
    }

    /// Reads the manifest.
    pub fn manifest(&self) -> io::Result<Manifest> {
        read_small(self.path.join(MANIFEST), &mut [0; 256]).map(Manifest::parse)
    }

    /// Every image, in the order of their names.
    pub fn images(&self) -> io::Result<Vec<ImageName>> {
        names(&self.path, ".events")
    }

    /// The subfolder for the files that are needed only while processes run.
    pub fn live(&self) -> PathBuf {
        self.path.join(LIVE)
    }

    /// The images that still have rings.
    pub fn live_images(&self) -> io::Result<Vec<ImageName>> {
        names(&self.path.join(LIVE), ".rings")
    }

    /// Whether an image has been begun.
    pub fn has(&self, name: ImageName) -> bool {
        fs::stat(self.image(name).events).is_ok()
    }

    /// Where an image's files are.
    pub fn image(&self, name: ImageName) -> ImageFiles {
        let path = |file: String| CString::new(self.path.join(file).into_os_string().into_vec()).unwrap_or_default();
        ImageFiles { events: path(format!("{name}.events")), rings: path(format!("{LIVE}/{name}.rings")) }
    }
}

fn names(folder: &Path, extension: &str) -> io::Result<Vec<ImageName>> {
    let mut names: Vec<_> =
        list(folder)?.iter().filter_map(|file| ImageName::parse(file.to_bytes(), extension)).collect();
    names.sort();
    Ok(names)
}
