//! How workers find each other's parts: each one hands its files out on an abstract socket, which ends with it.
//!
//! A caller sends a part's key. The answer is one byte, which carries the file if the worker has it. Anyone may bind or
//! call an abstract name, so both sides deal only with their own user.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::socket;

pub type Key = [u8; 32];

/// The most workers that serve the parts of one checkpoint.
const MAX_WORKERS: usize = 64;
/// How long the other side may be silent.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The same once one has been silent that long, so that the waits for frozen workers do not add up.
const BRIEF_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the workers before this one may take, each of which may be waiting for one that is frozen.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(10);

/// The exchanges in which this process has waited in vain.
static SILENT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The workers of one user and one checkpoint.
pub struct Exchange {
    name: String,
}

pub struct Found {
    /// One for each key.
    pub files: Vec<Option<File>>,
    /// A worker was there, but stayed silent.
    pub unanswered: bool,
}

impl Exchange {
    pub fn new(origin: &Key) -> Self {
        let origin: String = origin[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { name: format!("spillway-{}-{origin}", socket::own_user()) }
    }

    fn address(&self, index: impl std::fmt::Display) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("{}-{index}", self.name))
    }

    /// One worker at a time has what this returns.
    pub fn take_turn(&self) -> io::Result<UnixListener> {
        let began = Instant::now();
        loop {
            match UnixListener::bind_addr(&self.address("turn")?) {
                Err(error) if error.kind() != ErrorKind::AddrInUse => return Err(error),
                Err(_) if began.elapsed() < TURN_TIMEOUT => thread::sleep(RETRY),
                Err(_) => return Err(io::Error::other("another worker froze as it began to share")),
                turn => return turn,
            }
        }
    }

    pub fn ask(&self, keys: &[Key]) -> Found {
        let mut found = Found { files: keys.iter().map(|_| None).collect(), unanswered: false };
        for index in 0..MAX_WORKERS {
            if found.files.iter().all(Option::is_some) {
                break;
            }
            let asked = self.ask_one(index, keys, &mut found.files);
            if asked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                found.unanswered = true;
                SILENT.lock().unwrap_or_else(PoisonError::into_inner).insert(self.name.clone());
            }
        }
        found
    }

    fn timeout(&self) -> Duration {
        if SILENT.lock().unwrap_or_else(PoisonError::into_inner).contains(&self.name) { BRIEF_TIMEOUT } else { TIMEOUT }
    }

    fn ask_one(&self, index: usize, keys: &[Key], files: &mut [Option<File>]) -> io::Result<()> {
        let mut peer = trusted(UnixStream::connect_addr(&self.address(index)?)?, self.timeout())?;
        for (key, file) in keys.iter().zip(files).filter(|(_, file)| file.is_none()) {
            peer.write_all(key)?;
            *file = socket::receive(&peer)?;
        }
        Ok(())
    }

    /// Hands the files to those who ask, until the server is dropped.
    pub fn serve_files(&self, files: HashMap<Key, File>) -> io::Result<FileServer> {
        let listener = (0..MAX_WORKERS).find_map(|index| UnixListener::bind_addr(&self.address(index).ok()?).ok());
        let listener =
            listener.ok_or_else(|| io::Error::other(format!("{MAX_WORKERS} workers share this model already")))?;
        let files = Arc::new(files);
        let (callers, served) = (listener.try_clone()?, Arc::downgrade(&files));
        thread::Builder::new().name("share".into()).spawn(move || {
            while served.strong_count() > 0 {
                match callers.accept() {
                    Ok((caller, _)) => _ = answer(caller, &served),
                    Err(_) => thread::sleep(RETRY),
                }
            }
        })?;
        Ok(FileServer { listener, _files: files })
    }
}

pub struct FileServer {
    listener: UnixListener,
    _files: Arc<HashMap<Key, File>>,
}

impl Drop for FileServer {
    fn drop(&mut self) {
        socket::stop_listening(&self.listener);
    }
}

fn trusted(peer: UnixStream, timeout: Duration) -> io::Result<UnixStream> {
    if socket::user_of(&peer)? != socket::own_user() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    peer.set_read_timeout(Some(timeout))?;
    peer.set_write_timeout(Some(timeout))?;
    Ok(peer)
}

/// Ends with an error when the caller hangs up.
fn answer(caller: UnixStream, served: &Weak<HashMap<Key, File>>) -> io::Result<()> {
    let (mut caller, mut key) = (trusted(caller, TIMEOUT)?, Key::default());
    loop {
        caller.read_exact(&mut key)?;
        socket::send(&caller, served.upgrade().as_ref().and_then(|files| files.get(&key)))?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frozen_worker_is_waited_for_once_and_hides_no_other() {
        let (origin, key): (Key, Key) = (std::array::from_fn(|at| std::process::id().to_le_bytes()[at % 4]), [1; 32]);
        let exchange = Exchange::new(&origin);
        let _frozen = UnixListener::bind_addr(&exchange.address(0).unwrap()).unwrap();
        let _server = exchange.serve_files([(key, tempfile::tempfile().unwrap())].into()).unwrap();
        assert_eq!(exchange.timeout(), TIMEOUT);
        let found = exchange.ask(&[key]);
        assert!(found.unanswered && found.files[0].is_some());
        assert_eq!(Exchange::new(&origin).timeout(), BRIEF_TIMEOUT);
    }
}
