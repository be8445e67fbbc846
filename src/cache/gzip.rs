//! One gzip stream spliced from pieces that were compressed apart.
//!
//! A deflate stream that starts with an empty dictionary and ends on a sync flush can follow any
//! other such stream (RFC 1951), and CRCs can be combined without the data.

use std::cell::RefCell;

use bytes::Bytes;
use flate2::{Compress, Compression, FlushCompress};
use zlib_rs::crc32::{crc32_combine_gen, crc32_combine_op};

/// This header says: deflate, no name, no time, and an unknown system (RFC 1952).
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// An empty final block.
const LAST_BLOCK: [u8; 2] = [0x03, 0x00];

/// The apiserver settles for level 1; we compress once for all agents.
const LEVEL: Compression = Compression::new(4);

/// Some deflate blocks, and the CRC and length of what they hold.
#[derive(Clone, Debug)]
pub struct Piece {
    pub bytes: Bytes,
    crc: u32,
    /// What moves the CRC of earlier bytes past this piece. Finding it is most of the work of combining
    /// two CRCs, so that is done once for all who send the piece.
    crc_shift: u32,
    plain_len: u64,
}

impl Default for Piece {
    fn default() -> Self {
        Self::new(Bytes::new(), 0, 0)
    }
}

impl Piece {
    /// Compresses `plain` by itself, so that the piece can follow anything.
    pub fn deflated(plain: &[u8]) -> Self {
        thread_local!(static COMPRESSOR: RefCell<Compress> = RefCell::new(Compress::new(LEVEL, false)));
        COMPRESSOR.with_borrow_mut(|compressor| {
            compressor.reset();
            Self::continuing(compressor, plain).unwrap_or_else(|| Self::stored(plain))
        })
    }

    /// The piece may refer to all that `compressor` was given since its last reset, so it can follow
    /// only that.
    pub fn continuing(compressor: &mut Compress, plain: &[u8]) -> Option<Self> {
        // Even bytes that do not compress fit in this, so one call takes them all.
        let mut out = Vec::with_capacity(plain.len() + plain.len() / 8 + 64);
        let before = compressor.total_in();
        compressor.compress_vec(plain, &mut out, FlushCompress::Sync).ok()?;
        let is_whole =
            compressor.total_in() - before == plain.len() as u64 && out.len() < out.capacity();
        is_whole.then(|| Self::of(Bytes::copy_from_slice(&out), plain))
    }

    /// Wraps `plain` without compressing it. The piece ends on an empty block, as a sync flush does,
    /// because only at one of those does Go's reader hand over what it has read.
    pub fn stored(plain: &[u8]) -> Self {
        let mut out = Vec::with_capacity(plain.len() + 16);
        for block in plain.chunks(u16::MAX.into()) {
            push_stored_block(&mut out, block);
        }
        push_stored_block(&mut out, &[]);
        Self::of(out.into(), plain)
    }

    /// A piece of a body that is not in gzip at all. It has no CRC.
    pub(super) fn plain(bytes: Vec<u8>) -> Self {
        Self::new(bytes.into_boxed_slice().into(), 0, 0)
    }

    pub fn joined<'a>(pieces: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut bytes = Vec::with_capacity(pieces.clone().map(|piece| piece.bytes.len()).sum());
        let mut all = Stream::default();
        for piece in pieces {
            bytes.extend_from_slice(&piece.bytes);
            all.count(piece);
        }
        Self::new(bytes.into(), all.crc, all.plain_len)
    }

    fn of(bytes: Bytes, plain: &[u8]) -> Self {
        Self::new(bytes, crc32fast::hash(plain), plain.len() as u64)
    }

    fn new(bytes: Bytes, crc: u32, plain_len: u64) -> Self {
        Self { bytes, crc, crc_shift: crc32_combine_gen(plain_len), plain_len }
    }
}

/// A stored block is a header byte, its length, the length's complement, and its bytes (RFC 1951).
fn push_stored_block(out: &mut Vec<u8>, block: &[u8]) {
    let len = block.len() as u16;
    out.push(0);
    out.extend_from_slice(&len.to_le_bytes());
    out.extend_from_slice(&(!len).to_le_bytes());
    out.extend_from_slice(block);
}

/// The one gzip member of one response. Some clients stop silently at the end of a first member, so
/// whatever sends a later part of the response must go on with the same stream.
#[derive(Debug, Default)]
pub struct Stream {
    crc: u32,
    plain_len: u64,
    has_begun: bool,
    /// The block of a feed's window that it ends with, if it does.
    pub(super) last_block: Option<u64>,
}

impl Stream {
    /// Appends `piece`, and returns the bytes to send for it.
    pub fn push(&mut self, piece: &Piece) -> Bytes {
        self.count(piece);
        self.last_block = None;
        if self.has_begun {
            return piece.bytes.clone();
        }
        self.has_begun = true;
        [&HEADER[..], &piece.bytes].concat().into()
    }

    /// The last bytes of the response. If nothing was pushed, they are a whole, empty member.
    pub fn finish(self) -> Bytes {
        let mut last = Vec::new();
        if !self.has_begun {
            last.extend_from_slice(&HEADER);
        }
        last.extend_from_slice(&LAST_BLOCK);
        last.extend_from_slice(&self.crc.to_le_bytes());
        last.extend_from_slice(&(self.plain_len as u32).to_le_bytes());
        last.into()
    }

    fn count(&mut self, piece: &Piece) {
        self.crc = crc32_combine_op(self.crc, piece.crc, piece.crc_shift);
        self.plain_len += piece.plain_len;
    }
}
