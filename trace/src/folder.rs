//! A trace's folder: the names of its files, and which run it belongs to.

use std::ffi::{CString, OsStr};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, OFlags};
use rustix::io::{self, Errno};
use rustix::process::getcwd;

use crate::FORMAT_VERSION;
use crate::file::{File, check_size_limit, list, read_small};

const MANIFEST: &str = "manifest";
const LIVE: &str = "live";
/// With a run's ID after it, the subfolder that has a part for each rank of that job.
const RANKS: &str = "ranks-";
/// The end of the name of totals that have taken the place of a folder's events.
const LATE_TOTALS: &str = ".late.totals";
/// The file with the symbols at the addresses on stacks.
pub const NAMES: &str = "names";
/// The file that packing adds, with the frames at those addresses.
pub const FRAMES: &str = "frames";
/// With a module's ID after it, the file with its symbols.
pub const SAVED_MODULE: &str = "module-";
const SIGNATURE: &str = "inject trace\n";

/// A number that no other process is likely to get.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u64::from_le_bytes(bytes) ^ crate::clock::wall_ns()
}

/// Whether a file of this name is one in which a trace keeps the names of functions.
pub fn has_names(file: &str) -> bool {
    let is_id = |id: &str| id.len() >= 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    [NAMES, FRAMES].contains(&file) || file.strip_prefix(SAVED_MODULE).is_some_and(is_id)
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

    /// Marks the folder as the trace of a run, in the current format. An earlier manifest is written over in place, so
    /// that it keeps its locks and never reads as empty.
    pub fn write_manifest(&self, run: u64) -> io::Result<()> {
        self.write_manifest_with(run, OFlags::empty())
    }

    /// [`Self::write_manifest`], which fails if there is one already.
    pub fn create_manifest(&self, run: u64) -> io::Result<()> {
        self.write_manifest_with(run, OFlags::EXCL)
    }

    fn write_manifest_with(&self, run: u64, flags: OFlags) -> io::Result<()> {
        let path = self.path.join(MANIFEST);
        let text = Manifest::text(FORMAT_VERSION, run);
        check_size_limit(|| Ok(text.len() as u64))?;
        let manifest = File::open(&path, OFlags::WRONLY | OFlags::CREATE | flags)?;
        io::write(&manifest, text.as_bytes()).inspect_err(|_| _ = fs::unlink(&path))?;
        fs::ftruncate(&manifest, text.len() as u64)
    }

    /// The part of a job's trace that one rank records into. It is laid out as a trace of its own.
    pub fn part(&self, run: u64, rank: u32, restarts: u32) -> Self {
        let name = if restarts == 0 { rank.to_string() } else { format!("{rank}.{restarts}") };
        Self { path: self.ranks_folder(run).join(name) }
    }

    /// Whether this is a [part](Self::part) of another folder.
    pub fn is_part(&self) -> bool {
        self.path.parent().and_then(Path::file_name).is_some_and(|name| is_ranks_folder(name.as_bytes()))
    }

    fn ranks_folder(&self, run: u64) -> PathBuf {
        self.path.join(format!("{RANKS}{run:016x}"))
    }

    fn ranks_folders(&self) -> Vec<PathBuf> {
        let mut names = list(&self.path).unwrap_or_default();
        names.retain(|name| is_ranks_folder(name.to_bytes()));
        names.iter().map(|name| self.path.join(OsStr::from_bytes(name.to_bytes()))).collect()
    }

    /// The subfolders that hold the parts of other jobs than `run`.
    pub fn ranks_folders_except(&self, run: u64) -> Vec<PathBuf> {
        self.ranks_folders().into_iter().filter(|path| *path != self.ranks_folder(run)).collect()
    }

    /// The parts in one of those subfolders, in the order of their ranks.
    pub fn parts_in(ranks_folder: &Path) -> Vec<Self> {
        let numbered = |name: CString| {
            let name = name.into_string().ok()?;
            let (rank, restarts) = name.split_once('.').unwrap_or((&name, "0"));
            Some(([rank.parse::<u32>().ok()?, restarts.parse().ok()?], ranks_folder.join(&name)))
        };
        let mut parts = Vec::from_iter(list(ranks_folder).unwrap_or_default().into_iter().filter_map(numbered));
        parts.sort();
        parts.into_iter().map(|(_, path)| Self { path }).collect()
    }

    /// The folders that hold the trace's images and totals: this one, and each rank's part.
    pub fn parts(&self) -> Vec<Self> {
        let ranks_folders = match self.manifest() {
            Ok(Manifest::Sound { run, .. }) => vec![self.ranks_folder(run)],
            _ => self.ranks_folders(),
        };
        [self.clone()].into_iter().chain(ranks_folders.iter().flat_map(|path| Self::parts_in(path))).collect()
    }

    /// Removes the folder, if nothing was recorded in it.
    pub fn abandon(&self) {
        if self.images().is_ok_and(|images| images.is_empty()) {
            let _ = fs::unlink(self.path.join(MANIFEST));
            self.remove_names();
            self.unlink_live();
            let _ = fs::rmdir(self.path.join(LIVE));
            let _ = fs::rmdir(&self.path);
        }
    }

    /// Deletes the trace's files, except the manifest and the parts. Others may be deleting them too.
    pub fn remove_records(&self) -> io::Result<()> {
        fn remove(path: impl rustix::path::Arg) -> io::Result<()> {
            fs::unlink(path)
                .or_else(|error| if matches!(error, Errno::NOENT | Errno::STALE) { Ok(()) } else { Err(error) })
        }
        self.remove_names();
        [self.files_ending(".rank"), self.files_ending(".mark"), self.totals()]
            .into_iter()
            .flatten()
            .try_for_each(remove)?;
        self.live_images().unwrap_or_default().into_iter().try_for_each(|name| remove(self.image(name).rings))?;
        self.images()?.into_iter().try_for_each(|name| remove(self.image(name).events))
    }

    fn remove_names(&self) {
        for name in list(&self.path).unwrap_or_default().iter().filter_map(|name| name.to_str().ok()) {
            if has_names(name) {
                let _ = fs::unlink(self.path.join(name));
            }
        }
    }

    fn files_ending(&self, ending: &str) -> Vec<PathBuf> {
        let mut names = list(&self.path).unwrap_or_default();
        names.retain(|name| name.to_bytes().ends_with(ending.as_bytes()) && name.to_bytes()[0].is_ascii_digit());
        names.sort();
        names.iter().map(|name| self.path.join(OsStr::from_bytes(name.to_bytes()))).collect()
    }

    /// The files in which launchers have added events up.
    pub fn totals(&self) -> Vec<PathBuf> {
        self.files_ending(".totals")
    }

    /// For a launcher that adds events up: the folder that they pass through, and the file for its totals.
    pub fn for_totals(&self) -> (Self, PathBuf) {
        let name = launchers_name();
        (Self { path: self.live().join(&name) }, self.path.join(name + ".totals"))
    }

    /// For a launcher that goes over from events to totals: the file for those.
    pub fn for_late_totals(&self) -> PathBuf {
        self.path.join(launchers_name() + LATE_TOTALS)
    }

    /// Whether totals have taken the place of its images. What is left of those is no part of the trace.
    pub fn has_late_totals(&self) -> bool {
        !self.files_ending(LATE_TOTALS).is_empty()
    }

    /// The space that its files take on disk, without the ranks' parts.
    pub fn bytes_on_disk(&self) -> u64 {
        bytes_on_disk(&self.path)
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

    /// Replaces the empty [`Self::live`] folder with a link to a new folder in `storage`.
    pub fn link_live_to(&self, storage: &Path) -> io::Result<()> {
        let target = Self::new(storage)?.path.join(format!("inject-rings-{:016x}", random()));
        fs::mkdir(&target, fs::Mode::RWXU)?;
        fs::rmdir(self.live()).and_then(|()| fs::symlink(&target, self.live())).inspect_err(|_| _ = fs::rmdir(&target))
    }

    /// Undoes [`Self::link_live_to`], unless files are left behind the link.
    pub fn unlink_live(&self) {
        if let Ok(target) = fs::readlink(self.live(), Vec::new())
            && matches!(fs::rmdir(&target), Ok(()) | Err(Errno::NOENT))
        {
            let _ = fs::unlink(self.live());
            let _ = fs::mkdir(self.live(), fs::Mode::RWXU);
        }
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

fn is_ranks_folder(name: &[u8]) -> bool {
    name.strip_prefix(RANKS.as_bytes()).is_some_and(|run| run.len() == 16)
}

/// The file that a viewer creates to have a launcher mark the present moment in its `totals`.
pub fn mark_request(totals: &Path) -> PathBuf {
    totals.with_extension("mark")
}

fn launchers_name() -> String {
    format!("{}-{:08x}", rustix::process::getpid().as_raw_pid(), Place::here().space)
}

fn bytes_on_disk(folder: &Path) -> u64 {
    let of_entry = |name: &CString| {
        let path = folder.join(OsStr::from_bytes(name.to_bytes()));
        match fs::lstat(&path) {
            _ if name.to_bytes().starts_with(RANKS.as_bytes()) => 0,
            Ok(status) if fs::FileType::from_raw_mode(status.st_mode).is_dir() => bytes_on_disk(&path),
            // The rings in a spare file have two names.
            Ok(status) => (status.st_blocks as u128 * 512 / u128::from(status.st_nlink).max(1)) as u64,
            Err(_) => 0,
        }
    };
    list(folder).unwrap_or_default().iter().map(of_entry).sum()
}

fn names(folder: &Path, extension: &str) -> io::Result<Vec<ImageName>> {
    let mut names: Vec<_> =
        list(folder)?.iter().filter_map(|file| ImageName::parse(file.to_bytes(), extension)).collect();
    names.sort();
    Ok(names)
}
