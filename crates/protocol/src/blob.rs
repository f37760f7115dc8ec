//! Blobs: values too large for a task. They are files in the server's home, outside the store, and go with their app.
//!
//! A process that can see the app's directory may use it directly. These requests serve all others.

use crate::Request;
use crate::ask::requests;
use scalebox_model::{AppId, Text};

requests! {
    /// Each may be sent again. A blob travels in pieces of [`crate::TRANSFER_BYTES`], of which the last is shorter.
    pub enum BlobRequest in blob_requests, sent as Request::Blob;

    MakeBlobDir(AppId) -> (),
    /// The blob is on disk once its last piece has been answered.
    WriteBlob { app: AppId, name: String, offset: u64, bytes: Text } -> (),
    ReadBlob { app: AppId, name: String, offset: u64 } -> Text,
    DeleteBlob { app: AppId, name: String } -> (),
}

impl BlobRequest {
    pub fn app(&self) -> AppId {
        match self {
            Self::MakeBlobDir(app)
            | Self::WriteBlob { app, .. }
            | Self::ReadBlob { app, .. }
            | Self::DeleteBlob { app, .. } => *app,
        }
    }
}
