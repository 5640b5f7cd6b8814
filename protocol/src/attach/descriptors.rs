//! Sends open files to a process that is another user's, or that has another root.
//!
//! The agent makes a pair of sockets, and the attacher takes a copy of one end with `pidfd_getfd`. The files go one at a
//! time, so that the process needs only three free descriptors: first the lease, and then the [`spares`](crate::spares).

use std::mem::MaybeUninit;
use std::time::Duration;

use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::io::{self, Errno, IoSlice, IoSliceMut};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use trace::file::File;

/// How long either side waits for the other.
const TIMEOUT: Duration = Duration::from_secs(1);
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// The agent's side.
pub struct Receiver {
    own_end: File,
    other_end: File,
}

impl Receiver {
    /// Makes the sockets.
    pub fn new() -> io::Result<Self> {
        let ends = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (own_end, other_end) = (File::from(ends.0), File::from(ends.1));
        set_socket_timeout(&own_end, Timeout::Recv, Some(TIMEOUT))?;
        Ok(Self { own_end, other_end })
    }

    /// The number of the descriptor that the attacher is to copy.
    pub fn senders_end(&self) -> i32 {
        self.other_end.as_fd().as_raw_fd()
    }

    /// Waits for the next file.
    pub fn receive(&self) -> io::Result<File> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&self.own_end, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
            _ => None,
        });
        // The kernel drops a descriptor that the process has no room for.
        file.ok_or(Errno::MFILE)
    }
}

/// Sends a file through a copy of the [`Receiver::senders_end`].
pub fn send(socket: BorrowedFd<'_>, file: BorrowedFd<'_>) -> io::Result<()> {
    set_socket_timeout(socket, Timeout::Send, Some(TIMEOUT))?;
    let files = [file];
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)
}
