//! Where the server listens, and which names it answers to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

/// `[HOST:]PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// In lower case, and without brackets.
    host: Option<String>,
    port: u16,
}

fn plain(host: &str) -> String {
    host.trim().trim_start_matches('[').trim_end_matches([']', '.']).to_ascii_lowercase()
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let port = port.trim().parse().ok().filter(|_| !host.contains('/'));
        let port = port.ok_or("it takes a port, or a host and a port, such as 6060, 0.0.0.0:6060 or [::1]:6060")?;
        Ok(Self { host: Some(plain(host)).filter(|host| !host.is_empty()), port })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.host {
            Some(host) if host.contains(':') => write!(out, "[{host}]:{}", self.port),
            Some(host) => write!(out, "{host}:{}", self.port),
            None => write!(out, "{}:{}", Ipv4Addr::LOCALHOST, self.port),
        }
    }
}

impl Address {
    /// The socket addresses that it may mean.
    pub(super) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        match &self.host {
            Some(host) => Ok((host.as_str(), self.port).to_socket_addrs()?.collect()),
            None => Ok(vec![(Ipv4Addr::LOCALHOST, self.port).into()]),
        }
    }

    /// The names that a request may give in `Host`, when the server is bound to `bound`.
    pub(super) fn hosts(&self, bound: IpAddr) -> Hosts {
        let mut names = Vec::from_iter(self.host.iter().cloned().chain(["localhost".into()]));
        if !bound.is_loopback() {
            names.push(plain(&rustix::system::uname().nodename().to_string_lossy()));
        }
        Hosts { names }
    }
}

/// A page on another site can point a name of its own at this server, and then read the answers as its own. Such a
/// request has that name in `Host`. So only numeric addresses pass, and the names that are known to be this machine's.
pub struct Hosts {
    names: Vec<String>,
}

impl Hosts {
    pub fn allows(&self, host: &str) -> bool {
        let host = plain(host);
        host.parse::<IpAddr>().is_ok() || self.names.contains(&host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_loopback_unless_it_names_a_host() {
        let shown = |text: &str| text.parse::<Address>().map(|address| address.to_string()).ok();
        for (text, address) in [
            ("6060", "127.0.0.1:6060"),
            (" :6060 ", "127.0.0.1:6060"),
            ("LocalHost: 1", "localhost:1"),
            ("[::1]:0", "[::1]:0"),
            ("0.0.0.0:80", "0.0.0.0:80"),
        ] {
            assert_eq!(shown(text).as_deref(), Some(address));
        }
        assert_eq!(["", "localhost", "65536", "-1", "http://localhost:1"].map(shown), [const { None }; 5]);
    }

    #[test]
    fn only_addresses_and_this_machines_names_are_answered() {
        let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let hosts = "box.example:1".parse::<Address>().unwrap().hosts(Ipv4Addr::UNSPECIFIED.into());
        for host in ["LOCALHOST.", "[::1]", "192.0.2.7", "Box.Example", &own] {
            assert!(hosts.allows(host), "{host}");
        }
        for host in ["", "other.example", "localhost.other.example", "127.0.0.1.other.example"] {
            assert!(!hosts.allows(host), "{host}");
        }
    }
}
