//! An HTTP/2 client that behaves on the wire as Go's does.
//!
//! Go acknowledges every 4 KiB that it reads, and the server pays for each acknowledgement. The h2
//! crate waits for half a window, which would flatter whatever is measured. This client also has
//! no task of its own, so that thousands leave the machine to the servers.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use ringline_h2::hpack::{Decoder, Encoder, HeaderField};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::client::TlsStream;

use crate::upstream::{ConnectionKind, Credentials, Target};

// These frame types, flags and settings are from RFC 9113.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const CANCEL: u32 = 8;
const ENABLE_PUSH: u16 = 2;
const INITIAL_WINDOW_SIZE: u16 = 4;
const FRAME_HEADER: usize = 9;
/// The stream id of frames that concern the whole connection.
const CONNECTION: u32 = 0;

// Go's transport has these values.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;
const ACKNOWLEDGE_EVERY: usize = 4 << 10;
/// Every header goes into this table, even the token.
const HEADER_TABLE: usize = 4 << 10;

/// client-go gives up after as many.
const MAX_RETRIES: u64 = 10;
/// A request fails if the server sends nothing for this long.
const SILENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Debug)]
pub struct AgentRequest {
    pub method: &'static str,
    pub path: String,
    pub accept: &'static str,
    pub gzip: bool,
    /// The body is JSON, and must be small enough for one frame.
    pub body: Option<String>,
}

impl AgentRequest {
    pub fn get(path: impl Into<String>) -> Self {
        Self {
            method: "GET",
            path: path.into(),
            accept: "application/json",
            gzip: false,
            body: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Head {
    pub status: u16,
    pub hit: bool,
    pub gzip: bool,
    pub retry_after: Option<u64>,
}

#[derive(Debug)]
pub enum StreamPart {
    Head(Head),
    Data(Bytes),
    End,
    Reset,
}

struct Http2Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Bytes,
}

pub struct Agent {
    io: TlsStream<TcpStream>,
    authority: String,
    prefix: String,
    authorization: String,
    input: BytesMut,
    output: Vec<u8>,
    encoder: Encoder,
    decoder: Decoder,
    next_stream: u32,
    /// The bytes that we have read and not yet acknowledged, for each stream and for the connection.
    unacknowledged: HashMap<u32, usize>,
    /// A stream whose last frame has been returned, and whose end is returned next.
    ended: Option<u32>,
    /// How many answers of 429 it has had.
    pub retries: u64,
}

impl Agent {
    pub async fn connect_to(
        target: &Target,
        credentials: &Credentials,
        token: &str,
    ) -> Result<Self> {
        let url = &target.url;
        let io = target.dial(credentials, ConnectionKind::NoCertificate, &["h2"]).await;
        let mut agent = Self {
            io: io.map_err(|error| anyhow!("{url}: {error}"))?,
            authority: url.authority().map(ToString::to_string).unwrap_or_default(),
            prefix: url.path().trim_end_matches('/').into(),
            authorization: format!("Bearer {token}"),
            input: BytesMut::new(),
            output: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
            encoder: Encoder::new(HEADER_TABLE),
            decoder: Decoder::new(HEADER_TABLE),
            next_stream: 1,
            unacknowledged: HashMap::new(),
            ended: None,
            retries: 0,
        };
        let mut settings = Vec::new();
        for (setting, value) in [(ENABLE_PUSH, 0), (INITIAL_WINDOW_SIZE, STREAM_WINDOW)] {
            settings.put_u16(setting);
            settings.put_u32(value);
        }
        agent.frame(SETTINGS, 0, CONNECTION, &settings);
        agent.frame(WINDOW_UPDATE, 0, CONNECTION, &CONNECTION_WINDOW.to_be_bytes());
        Ok(agent)
    }

    /// Queues a request, which [`Self::next`] sends. Returns its stream.
    pub fn start(&mut self, request: &AgentRequest) -> u32 {
        let path = format!("{}{}", self.prefix, request.path);
        let media = if request.method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let mut headers = vec![
            (":method", request.method),
            (":scheme", "https"),
            (":authority", &self.authority),
            (":path", &path),
            ("authorization", &self.authorization),
            ("accept", request.accept),
            ("user-agent", "kube-levee-bench"),
        ];
        if request.gzip {
            headers.push(("accept-encoding", "gzip"));
        }
        if request.body.is_some() {
            headers.push(("content-type", media));
        }
        let fields = headers.into_iter().map(|(name, value)| HeaderField::new(name, value));
        let mut block = Vec::new();
        self.encoder.encode(&Vec::from_iter(fields), &mut block);
        let stream = self.next_stream;
        self.next_stream += 2;
        match &request.body {
            Some(body) => {
                self.frame(HEADERS, END_HEADERS, stream, &block);
                self.frame(DATA, END_STREAM, stream, body.as_bytes());
            }
            None => self.frame(HEADERS, END_HEADERS | END_STREAM, stream, &block),
        }
        stream
    }

    /// The next thing that happens on any stream.
    pub async fn next(&mut self) -> Result<(u32, StreamPart)> {
        loop {
            if let Some(stream) = self.ended.take() {
                self.unacknowledged.remove(&stream);
                return Ok((stream, StreamPart::End));
            }
            let Some(Http2Frame { kind, flags, stream, payload }) = self.take_frame() else {
                self.flush().await?;
                self.input.reserve(8 << 10);
                if self.io.read_buf(&mut self.input).await? == 0 {
                    bail!("the server closed the connection");
                }
                continue;
            };
            if matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0 {
                self.ended = Some(stream);
            }
            match kind {
                DATA => {
                    self.acknowledge(CONNECTION, payload.len());
                    self.acknowledge(stream, payload.len());
                    return Ok((stream, StreamPart::Data(payload)));
                }
                HEADERS => return Ok((stream, StreamPart::Head(self.decode_head(&payload)?))),
                RST_STREAM => return Ok((stream, StreamPart::Reset)),
                SETTINGS if flags & ACK == 0 => self.frame(SETTINGS, ACK, CONNECTION, &[]),
                PING if flags & ACK == 0 => self.frame(PING, ACK, CONNECTION, &payload),
                _ => {}
            }
        }
    }

    /// One whole exchange, repeated on 429. The body of the last answer goes to `sink`.
    pub async fn stream(
        &mut self,
        request: &AgentRequest,
        mut sink: impl FnMut(Head, &[u8]),
    ) -> Result<Head> {
        for _ in 0..=MAX_RETRIES {
            let ours = self.start(request);
            let mut head = Head::default();
            loop {
                match timeout(SILENCE, self.next()).await?? {
                    (stream, _) if stream != ours => {}
                    (_, StreamPart::Head(received)) => head = received,
                    (_, StreamPart::Data(data)) if head.retry_after.is_none() => sink(head, &data),
                    (_, StreamPart::Data(_)) => {}
                    (_, StreamPart::End) => break,
                    (_, StreamPart::Reset) => bail!("the server reset {}", request.path),
                }
            }
            let Some(seconds) = head.retry_after else { return Ok(head) };
            self.retries += 1;
            sleep(Duration::from_secs(seconds)).await;
        }
        bail!("{} was refused {MAX_RETRIES} times", request.path)
    }

    /// Opens a watch, and cancels it once `is_enough`, which is given each piece of its body.
    pub async fn watch_until(
        &mut self,
        request: &AgentRequest,
        mut is_enough: impl FnMut(Head, &[u8]) -> Result<bool>,
    ) -> Result<Head> {
        let ours = self.start(request);
        let mut head = Head::default();
        loop {
            match timeout(SILENCE, self.next()).await?? {
                (stream, _) if stream != ours => {}
                (_, StreamPart::Head(received)) => head = received,
                (_, StreamPart::Data(data)) if is_enough(head, &data)? => break,
                (_, StreamPart::Data(_)) => {}
                (_, StreamPart::End | StreamPart::Reset) => {
                    bail!("{} ended with {}", request.path, head.status)
                }
            }
        }
        self.frame(RST_STREAM, 0, ours, &CANCEL.to_be_bytes());
        self.unacknowledged.remove(&ours);
        self.flush().await?;
        Ok(head)
    }

    /// Opens a watch, again after each 429, and leaves it open. Returns once its headers are in.
    pub async fn open_watch(&mut self, request: &AgentRequest) -> Result<Head> {
        for _ in 0..=MAX_RETRIES {
            let ours = self.start(request);
            let head = loop {
                match timeout(SILENCE, self.next()).await?? {
                    (stream, _) if stream != ours => {}
                    (_, StreamPart::Head(head)) => break head,
                    _ => bail!("the server reset {}", request.path),
                }
            };
            let Some(seconds) = head.retry_after else { return Ok(head) };
            self.retries += 1;
            sleep(Duration::from_secs(seconds)).await;
        }
        bail!("{} was refused {MAX_RETRIES} times", request.path)
    }

    /// The body of a successful answer.
    pub async fn fetch(&mut self, request: &AgentRequest) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        let Head { status, .. } =
            self.stream(request, |_, data| body.extend_from_slice(data)).await?;
        if !(200..300).contains(&status) {
            let text = String::from_utf8_lossy(&body);
            bail!("{} answered {status}: {}", request.path, text.escape_debug());
        }
        Ok(body)
    }

    async fn flush(&mut self) -> Result<()> {
        if !self.output.is_empty() {
            self.io.write_all(&std::mem::take(&mut self.output)).await?;
            self.io.flush().await?;
        }
        Ok(())
    }

    fn take_frame(&mut self) -> Option<Http2Frame> {
        let mut header = self.input.get(..FRAME_HEADER)?;
        let len = header.get_uint(3) as usize;
        let kind = header.get_u8();
        let flags = header.get_u8();
        let stream = header.get_u32();
        if self.input.len() < FRAME_HEADER + len {
            return None;
        }
        self.input.advance(FRAME_HEADER);
        let payload = self.input.split_to(len).freeze();
        Some(Http2Frame { kind, flags, stream, payload })
    }

    fn decode_head(&mut self, block: &[u8]) -> Result<Head> {
        let mut head = Head::default();
        for HeaderField { name, value } in self.decoder.decode(block).context("bad headers")? {
            let value = String::from_utf8_lossy(&value);
            match &name[..] {
                b":status" => head.status = value.parse()?,
                b"cache-status" => {
                    head.hit =
                        value.starts_with("kube-levee; hit") || value.ends_with("; collapsed");
                }
                b"content-encoding" => head.gzip = value == "gzip",
                b"retry-after" => head.retry_after = value.parse().ok(),
                _ => {}
            }
        }
        Ok(head)
    }

    fn acknowledge(&mut self, stream: u32, len: usize) {
        let pending = self.unacknowledged.entry(stream).or_default();
        *pending += len;
        if *pending >= ACKNOWLEDGE_EVERY && self.ended != Some(stream) {
            let increment = std::mem::take(pending) as u32;
            self.frame(WINDOW_UPDATE, 0, stream, &increment.to_be_bytes());
        }
    }

    fn frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.output.put_uint(payload.len() as u64, 3);
        self.output.extend([kind, flags]);
        self.output.put_u32(stream);
        self.output.extend_from_slice(payload);
    }
}
