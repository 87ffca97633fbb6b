//! Why a request failed, in a form that OpenAI's and Anthropic's clients both read.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::Error;

pub type Result<T> = std::result::Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    /// Whatever it quotes of the request comes after a colon, where [`Self::cause`] ends.
    pub message: String,
    /// The parameter at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

/// Why a request failed, for the log.
#[derive(Clone)]
pub struct Cause(pub String);

impl Cause {
    pub fn client_left() -> Self {
        Self("the client left".into())
    }
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            param: None,
            code: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    /// `fault` goes on from the parameter's name: "must be a string".
    pub fn parameter(name: String, fault: &str) -> Self {
        let message = format!("`{name}` {fault}");
        Self {
            param: Some(name),
            ..Self::invalid(message)
        }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self {
            code: Some(code),
            ..self
        }
    }

    pub fn cause(&self) -> Cause {
        let head = self.message.split_once(": ").map(|(head, _)| head);
        let head = head.filter(|_| self.status.is_client_error());
        Cause(head.unwrap_or(&self.message).into())
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            StatusCode::INTERNAL_SERVER_ERROR => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {
            "message": self.message, "type": kind, "param": self.param, "code": self.code,
        }})
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Usage(message) => Self::invalid(message),
            other => Self::internal(other),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        response.extensions_mut().insert(self.cause());
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            (response.headers_mut()).insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}
