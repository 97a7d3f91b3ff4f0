//! The web console's files. They hold nothing of the server's, so they need no API key; the page asks for one.

use axum::Router;
use axum::extract::Path;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::error::{ApiError, Result};

/// Nothing loads from elsewhere or runs inline, and no script can turn a string into HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../console/", $name)))),*] };
}

const PAGE: &str = include_str!("../../console/index.html");
/// By content type, the name and text of each file.
const FILES: [(&str, &[(&str, &str)]); 5] = [
    ("image/svg+xml", embed!("icon.svg")),
    ("text/css; charset=utf-8", embed!("base.css", "chat.css", "history.css", "server.css")),
    (SCRIPT, embed!("main.js", "api.js", "dom.js", "format.js", "chat.js", "exchange.js", "markdown.js")),
    (SCRIPT, embed!("history.js", "store.js", "settings.js", "models.js")),
    (SCRIPT, embed!("workers.js", "groups.js", "memory.js", "experts.js", "plots.js")),
];
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    Router::new().route("/", get(async || send("text/html; charset=utf-8", PAGE))).route("/console/{file}", get(file))
}

async fn file(Path(name): Path<String>) -> Result<Response> {
    let found = FILES.iter().find_map(|&(kind, files)| Some(send(kind, files.iter().find(|file| file.0 == name)?.1)));
    found.ok_or(ApiError::UnknownRoute)
}

fn send(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        // After an upgrade, a browser must not mix old files with new.
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
