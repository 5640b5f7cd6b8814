//! Checks a request, finds what it asks for, and wraps the answer.

use oxhttp::model::{Body, Method, Request, Response, StatusCode, header};

use super::address::Hosts;
use crate::summary::SPACES;

/// What can be asked for.
pub enum Endpoint {
    Page,
    Profile { space: &'static str, default_type: &'static str },
    Metrics,
}

impl Endpoint {
    fn content_type(&self) -> &'static str {
        match self {
            Self::Page => "text/html; charset=utf-8",
            Self::Profile { .. } => "application/octet-stream",
            Self::Metrics => "text/plain; version=0.0.4; charset=utf-8",
        }
    }
}

/// Why a request gets no answer.
pub struct Refusal {
    status: StatusCode,
    reason: String,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }
}

fn profile(query: &str, default_type: &'static str) -> Result<Endpoint, Refusal> {
    let parameter = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    if parameter("seconds").is_some() {
        let reason = "there are no delta profiles: fetch two, and give the first to pprof as -diff_base";
        return Err(Refusal::new(StatusCode::BAD_REQUEST, reason));
    }
    let wanted = parameter("space").unwrap_or("heap");
    match SPACES.into_iter().find(|name| name.eq_ignore_ascii_case(wanted)) {
        Some(space) => Ok(Endpoint::Profile { space, default_type }),
        None => Err(Refusal::new(StatusCode::BAD_REQUEST, format!("space is one of {}", SPACES.join(", ")))),
    }
}

fn endpoint(request: &Request<Body>, hosts: &Hosts) -> Result<Endpoint, Refusal> {
    // The library has filled the URI's host in from `Host`.
    let uri = request.uri();
    if !uri.host().is_some_and(|host| hosts.allows(host)) {
        let reason = "this server does not answer to that name: use its address, or give the name to --serve";
        return Err(Refusal::new(StatusCode::FORBIDDEN, reason));
    }
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only"));
    }
    let query = uri.query().unwrap_or_default();
    match uri.path() {
        "/" => Ok(Endpoint::Page),
        "/metrics" => Ok(Endpoint::Metrics),
        "/debug/pprof/heap" => profile(query, "inuse_space"),
        "/debug/pprof/allocs" => profile(query, "alloc_space"),
        _ => {
            Err(Refusal::new(StatusCode::NOT_FOUND, "there are /, /metrics, /debug/pprof/heap and /debug/pprof/allocs"))
        }
    }
}

/// Responds to a request, with the body that `ask` gives.
pub fn respond(
    request: &Request<Body>,
    hosts: &Hosts,
    ask: impl FnOnce(Endpoint) -> Result<Vec<u8>, Refusal>,
) -> Response<Body> {
    let response = Response::builder()
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::X_FRAME_OPTIONS, "DENY");
    let answer = endpoint(request, hosts).and_then(|endpoint| Ok((endpoint.content_type(), ask(endpoint)?)));
    let (response, body) = match answer {
        Ok((content_type, body)) => (response.header(header::CONTENT_TYPE, content_type), body),
        Err(Refusal { status, reason }) => {
            let response = response.status(status).header(header::CONTENT_TYPE, "text/plain; charset=utf-8");
            // With this header, `go tool pprof` shows the reason.
            (response.header("x-go-pprof", "1").header(header::ALLOW, "GET, HEAD"), (reason + "\n").into_bytes())
        }
    };
    let body = if request.method() == Method::HEAD { Body::empty() } else { body.into() };
    response.body(body).expect("the headers are valid constants")
}
