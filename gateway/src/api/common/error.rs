//! Errors as HTTP responses.

use axum::Json;
use axum::http::HeaderValue;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::ApiError;

/// In OpenAI's shape, unless `shape_errors` then finds that the caller speaks another protocol.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.kind().0, Json(openai_error_body(&self))).into_response();
        match self {
            Self::QueueFull | Self::NoRoomForChoices(_) => {
                response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"))
            }
            Self::Unauthorized => response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            _ => None,
        };
        response.extensions_mut().insert(self);
        response
    }
}

pub fn openai_error_body(error: &ApiError) -> Value {
    let (status, code) = error.kind();
    let kind = match status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.to_string(), "type": kind, "param": error.param(), "code": code}})
}
