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

use super::Side;
use crate::upstream::{ConnectionKind, Credentials, Target};

// Frame types and flags, from RFC 9113.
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
const FRAME_HEADER: usize = 9;

// Go's transport.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;
const ACKNOWLEDGE_EVERY: usize = 4 << 10;
/// Every header goes into it, the token too.
const HEADER_TABLE: usize = 4 << 10;

/// As in client-go.
const MAX_RETRIES: u64 = 10;
const SILENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Debug)]
pub struct Request {
    pub method: &'static str,
    pub path: String,
    pub accept: &'static str,
    pub gzip: bool,
    /// JSON, small enough for one frame.
    pub body: Option<String>,
}

impl Request {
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
pub enum Part {
    Head(Head),
    Data(Bytes),
    End,
    Reset,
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
    /// By stream; 0 is the connection.
    unacknowledged: HashMap<u32, usize>,
    ended: Option<u32>,
    /// Answers of 429 so far.
    pub retries: u64,
}

impl Agent {
    pub async fn connect(side: &Side, token: &str) -> Result<Self> {
        let choice =
            if side.is_sticky { crc32fast::hash(token.as_bytes()) } else { fastrand::u32(..) };
        let target =
            side.targets.get(choice as usize % side.targets.len().max(1)).context("no server")?;
        Self::connect_to(target, &side.credentials, token).await
    }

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
        // No server push, and the initial window.
        agent.frame(
            SETTINGS,
            0,
            0,
            &[&[0, 2, 0, 0, 0, 0, 0, 4][..], &STREAM_WINDOW.to_be_bytes()].concat(),
        );
        agent.frame(WINDOW_UPDATE, 0, 0, &CONNECTION_WINDOW.to_be_bytes());
        Ok(agent)
    }

    /// Queues a request, which [`Self::next`] sends. Returns its stream.
    pub fn start(&mut self, request: &Request) -> u32 {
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
        headers.extend(request.gzip.then_some(("accept-encoding", "gzip")));
        headers.extend(request.body.as_ref().map(|_| ("content-type", media)));
        let fields = headers.into_iter().map(|(name, value)| HeaderField::new(name, value));
        let mut block = Vec::new();
        self.encoder.encode(&Vec::from_iter(fields), &mut block);
        let stream = self.next_stream;
        self.next_stream += 2;
        self.frame(
            HEADERS,
            END_HEADERS | if request.body.is_none() { END_STREAM } else { 0 },
            stream,
            &block,
        );
        if let Some(body) = &request.body {
            self.frame(DATA, END_STREAM, stream, body.as_bytes());
        }
        stream
    }

    /// The next thing that happens on any stream.
    pub async fn next(&mut self) -> Result<(u32, Part)> {
        loop {
            if let Some(stream) = self.ended.take() {
                self.unacknowledged.remove(&stream);
                return Ok((stream, Part::End));
            }
            let Some((kind, flags, stream, payload)) = self.take_frame() else {
                self.flush().await?;
                self.input.reserve(8 << 10);
                if self.io.read_buf(&mut self.input).await? == 0 {
                    bail!("the server closed the connection");
                }
                continue;
            };
            self.ended =
                (matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0).then_some(stream);
            match kind {
                DATA => {
                    [0, stream].into_iter().for_each(|id| self.acknowledge(id, payload.len()));
                    return Ok((stream, Part::Data(payload)));
                }
                HEADERS => return Ok((stream, Part::Head(self.decode_head(&payload)?))),
                RST_STREAM => return Ok((stream, Part::Reset)),
                SETTINGS if flags & ACK == 0 => self.frame(SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => self.frame(PING, ACK, 0, &payload),
                _ => {}
            }
        }
    }

    /// One whole exchange, repeated on 429. The body of the last answer goes to `sink`.
    pub async fn stream(
        &mut self,
        request: &Request,
        mut sink: impl FnMut(Head, &[u8]),
    ) -> Result<Head> {
        for _ in 0..=MAX_RETRIES {
            let ours = self.start(request);
            let mut head = Head::default();
            loop {
                match timeout(SILENCE, self.next()).await?? {
                    (stream, _) if stream != ours => {}
                    (_, Part::Head(received)) => head = received,
                    (_, Part::Data(data)) if head.retry_after.is_none() => sink(head, &data),
                    (_, Part::Data(_)) => {}
                    (_, Part::End) => break,
                    (_, Part::Reset) => bail!("the server reset {}", request.path),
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
        request: &Request,
        mut is_enough: impl FnMut(Head, &[u8]) -> Result<bool>,
    ) -> Result<Head> {
        let ours = self.start(request);
        let mut head = Head::default();
        loop {
            match timeout(SILENCE, self.next()).await?? {
                (stream, _) if stream != ours => {}
                (_, Part::Head(received)) => head = received,
                (_, Part::Data(data)) if is_enough(head, &data)? => break,
                (_, Part::Data(_)) => {}
                (_, Part::End | Part::Reset) => {
                    bail!("{} ended with {}", request.path, head.status)
                }
            }
        }
        self.frame(RST_STREAM, 0, ours, &CANCEL.to_be_bytes());
        self.unacknowledged.remove(&ours);
        self.flush().await.map(|()| head)
    }

    /// The body of a successful answer.
    pub async fn fetch(&mut self, request: &Request) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        match self.stream(request, |_, data| body.extend_from_slice(data)).await?.status {
            200..300 => Ok(body),
            status => bail!(
                "{} answered {status}: {}",
                request.path,
                String::from_utf8_lossy(&body).escape_debug()
            ),
        }
    }

    async fn flush(&mut self) -> Result<()> {
        if !self.output.is_empty() {
            self.io.write_all(&std::mem::take(&mut self.output)).await?;
            self.io.flush().await?;
        }
        Ok(())
    }

    fn take_frame(&mut self) -> Option<(u8, u8, u32, Bytes)> {
        let mut header = self.input.get(..FRAME_HEADER)?;
        let len = header.get_uint(3) as usize;
        let kind = header.get_u8();
        let flags = header.get_u8();
        let stream = header.get_u32();
        let frame = (self.input.len() >= FRAME_HEADER + len)
            .then(|| self.input.split_to(FRAME_HEADER + len))?;
        Some((kind, flags, stream, frame.freeze().slice(FRAME_HEADER..)))
    }

    fn decode_head(&mut self, block: &[u8]) -> Result<Head> {
        let mut head = Head::default();
        for HeaderField { name, value } in self.decoder.decode(block).context("bad headers")? {
            let value = String::from_utf8_lossy(&value);
            match &name[..] {
                b":status" => head.status = value.parse()?,
                b"cache-status" => head.hit = value.starts_with("kube-levee; hit"),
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
