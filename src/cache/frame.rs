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
    meter: Meter,
}

/// The bytes of the frames that were made with it, and still exist.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<AtomicUsize>);

impl Meter {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Frame {
    pub fn new(plain: Vec<u8>, meter: &Meter) -> Self {
        meter.0.fetch_add(plain.len(), Relaxed);
        Self { plain: plain.into(), deflated: OnceLock::new(), meter: meter.clone() }
    }

    pub fn deflated(&self) -> &Piece {
        self.deflated.get_or_init(|| {
            let piece = Piece::deflated(&self.plain);
            self.meter.0.fetch_add(piece.bytes.len(), Relaxed);
            piece
        })
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        let deflated = self.deflated.get().map_or(0, |piece| piece.bytes.len());
        self.meter.0.fetch_sub(self.plain.len() + deflated, Relaxed);
    }
}
