//! One event as it is sent, and a count of the memory that such frames take.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;

use super::gzip::Piece;

#[derive(Debug)]
pub struct Frame {
    pub plain: Bytes,
    deflated: OnceLock<Piece>,
    meter: FrameMeter,
}

/// Counts the bytes of the frames that were made with it, and still exist.
#[derive(Clone, Debug, Default)]
pub struct FrameMeter {
    bytes: Arc<AtomicUsize>,
}

impl FrameMeter {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

impl Frame {
    pub fn new(plain: Vec<u8>, meter: &FrameMeter) -> Self {
        meter.bytes.fetch_add(plain.len(), Relaxed);
        Self { plain: plain.into(), deflated: OnceLock::new(), meter: meter.clone() }
    }

    pub fn deflated(&self) -> &Piece {
        self.deflated.get_or_init(|| {
            let piece = Piece::deflated(&self.plain);
            self.meter.bytes.fetch_add(piece.bytes.len(), Relaxed);
            piece
        })
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        let deflated = self.deflated.get().map_or(0, |piece| piece.bytes.len());
        self.meter.bytes.fetch_sub(self.plain.len() + deflated, Relaxed);
    }
}
