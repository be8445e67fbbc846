//! A GET and its answer in HTTP/1.1, for connections that callers take turns on.
//!
//! An answer must end exactly where the next begins. So this reads only answers whose end is beyond
//! doubt, as the apiserver's are, and gives up on the rest.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header,
};
use http_body::Body;
use httparse::Status;

const MAX_HEADERS: usize = 64;
const MAX_HEAD_BYTES: usize = 32 << 10;

/// The most that is set aside for data that has only been announced.
const MAX_RESERVED: usize = 64 << 10;

/// With a body or a length, a server might read the next caller's request as part of this one.
pub fn is_plain_get(request: &Request<impl Body>) -> bool {
    let framing = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING];
    request.method() == Method::GET
        && request.body().is_end_stream()
        && !request.headers().keys().any(|name| framing.contains(name))
}

/// A plain GET without a `Host`. `http`'s types hold no line breaks, so nothing needs escaping.
pub fn encode_get<B>(request: &Request<B>, server: &Uri) -> Vec<u8> {
    let prefix = server.path().trim_end_matches('/');
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let host = server.authority().map_or("", |authority| authority.as_str());
    // Room for a service account's token.
    let mut wire = Vec::with_capacity(2 << 10);
    for part in ["GET ", prefix, target, " HTTP/1.1\r\nhost: ", host] {
        wire.extend_from_slice(part.as_bytes());
    }
    for (name, value) in request.headers() {
        for part in [b"\r\n", name.as_str().as_bytes(), b": ", value.as_bytes()] {
            wire.extend_from_slice(part);
        }
    }
    wire.extend_from_slice(b"\r\n\r\n");
    wire
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an unusual HTTP/1.1 answer: {0}")]
pub struct Unusual(&'static str);

/// One answer, as it arrives.
#[derive(Debug, Default)]
pub struct Decoder {
    expects: Part,
    /// The head or the line that is not yet whole.
    text: Vec<u8>,
    head: Option<Response<()>>,
    data: Vec<u8>,
    closes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Part {
    #[default]
    Head,
    Data {
        left: usize,
        chunked: bool,
    },
    ChunkSize,
    ChunkEnd,
    Trailer,
    Nothing,
}

impl Decoder {
    pub fn push(&mut self, mut input: &[u8]) -> Result<(), Unusual> {
        while !input.is_empty() {
            let (taken, rest) = input.split_at(match self.expects {
                Part::Data { left, .. } => left.min(input.len()),
                _ => memchr::memchr(b'\n', input).map_or(input.len(), |at| at + 1),
            });
            input = rest;
            self.expects = match self.expects {
                Part::Data { left, chunked } => {
                    self.data.reserve(left.min(MAX_RESERVED));
                    self.data.extend_from_slice(taken);
                    Part::data(left - taken.len(), chunked)
                }
                Part::Nothing => return Err(Unusual("bytes after its end")),
                _ => self.push_text(taken)?,
            };
        }
        Ok(())
    }

    pub fn take_head(&mut self) -> Option<Response<()>> {
        self.head.take()
    }

    pub fn buffered(&self) -> usize {
        self.data.len()
    }

    pub fn take_data(&mut self) -> Bytes {
        std::mem::take(&mut self.data).into()
    }

    pub fn is_finished(&self) -> bool {
        self.expects == Part::Nothing
    }

    /// Whether the connection can take another request.
    pub fn is_reusable(&self) -> bool {
        self.is_finished() && !self.closes
    }

    fn push_text(&mut self, text: &[u8]) -> Result<Part, Unusual> {
        // Room for the apiserver's usual head.
        self.text.reserve_exact(512_usize.saturating_sub(self.text.len()));
        self.text.extend_from_slice(text);
        let next = match (self.expects, &self.text[..]) {
            (_, text) if text.len() > MAX_HEAD_BYTES => return Err(Unusual("too much text")),
            (Part::Head, [.., b'\r', b'\n', b'\r', b'\n']) => self.read_head()?,
            (Part::Head, [.., b'\r', b'\n']) => return Ok(Part::Head),
            (Part::ChunkSize, line @ [.., b'\r', b'\n']) => match chunk_size(line) {
                Some(0) => Part::Trailer,
                Some(left) => Part::data(left, true),
                None => return Err(Unusual("a bad chunk size")),
            },
            (Part::ChunkEnd, b"\r\n") => Part::ChunkSize,
            (Part::Trailer, b"\r\n") => Part::Nothing,
            (Part::Trailer, [.., b'\r', b'\n']) => Part::Trailer,
            (_, [.., b'\n']) => return Err(Unusual("a misplaced line break")),
            (unfinished, _) => return Ok(unfinished),
        };
        self.text.clear();
        Ok(next)
    }

    fn read_head(&mut self) -> Result<Part, Unusual> {
        const BAD: Unusual = Unusual("a bad head");
        let mut lines = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut lines);
        let (Ok(Status::Complete(_)), Some(1), Some(code)) =
            (parsed.parse(&self.text), parsed.version, parsed.code)
        else {
            return Err(BAD);
        };
        // The first three have no body, whatever they say. A balancer sends 408 unasked.
        if matches!(code, ..200 | 204 | 304 | 408) {
            return Err(Unusual("its status"));
        }
        let (mut head, mut body) = (Response::new(()), None);
        *head.status_mut() = StatusCode::from_u16(code).or(Err(BAD))?;
        // With room for `Cache-Status`.
        *head.headers_mut() = HeaderMap::with_capacity(parsed.headers.len() + 1);
        for line in parsed.headers {
            let name = HeaderName::from_bytes(line.name.as_bytes()).or(Err(BAD))?;
            let mut declare = |part: Option<Part>| {
                body = Some(part.filter(|_| body.is_none()).ok_or(Unusual("an unclear length"))?);
                Ok(())
            };
            match name {
                header::TRANSFER_ENCODING => {
                    declare((line.value == b"chunked").then_some(Part::ChunkSize))?;
                    continue;
                }
                header::CONTENT_LENGTH => {
                    declare(length(line.value).map(|left| Part::data(left, false)))?
                }
                header::CONNECTION => {
                    self.closes |= !line.value.eq_ignore_ascii_case(b"keep-alive")
                }
                _ => {}
            }
            head.headers_mut().append(name, HeaderValue::from_bytes(line.value).or(Err(BAD))?);
        }
        self.head = Some(head);
        body.ok_or(Unusual("no length"))
    }
}

impl Part {
    fn data(left: usize, chunked: bool) -> Self {
        match left {
            0 if chunked => Self::ChunkEnd,
            0 => Self::Nothing,
            _ => Self::Data { left, chunked },
        }
    }
}

fn length(digits: &[u8]) -> Option<usize> {
    str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?.parse().ok()
}

fn chunk_size(line: &[u8]) -> Option<usize> {
    match httparse::parse_chunk_size(line).ok()? {
        // httparse would take an empty line for the last chunk.
        Status::Complete((_, size)) if line.first()?.is_ascii_hexdigit() => size.try_into().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

    fn decode(wire: &str) -> Result<Decoder, Unusual> {
        let mut decoder = Decoder::default();
        decoder.push(wire.as_bytes()).map(|()| decoder)
    }

    #[test]
    fn only_a_get_without_a_body_is_plain() {
        let (get, body) = (|| Request::get("/"), |text: &'static str| Full::new(text.as_bytes()));
        assert!(is_plain_get(&get().body(body("")).unwrap()));
        for request in [
            get().body(body("x")),
            get().header("content-length", "5").body(body("")),
            get().header("transfer-encoding", "chunked").body(body("")),
            Request::head("/").body(body("")),
            Request::delete("/").body(body("")),
        ] {
            assert!(!is_plain_get(&request.unwrap()));
        }
    }

    #[test]
    fn a_get_keeps_every_header_and_the_servers_path() {
        let request = Request::get("/a?b").header("c", "1").header("c", "2").body(()).unwrap();
        assert_eq!(
            encode_get(&request, &Uri::from_static("https://host:1/k8s/")),
            b"GET /k8s/a?b HTTP/1.1\r\nhost: host:1\r\nc: 1\r\nc: 2\r\n\r\n"
        );
    }

    #[test]
    fn an_answer_ends_at_its_last_byte_wherever_it_is_split() {
        for (wire, status, data, reusable) in [
            ("HTTP/1.1 404 No\r\nContent-Length: 3\r\n\r\na\r\n", 404, "a\r\n", true),
            ("HTTP/1.1 429 \r\nConnection: close\r\nContent-Length: 0\r\n\r\n", 429, "", false),
            (&format!("{CHUNKED}3\r\n0\r\n\r\n1;x\r\nb\r\n0\r\nT: 1\r\n\r\n"), 200, "0\r\nb", true),
        ] {
            for split in 0..wire.len() {
                let mut decoder = decode(&wire[..split]).unwrap();
                assert!(!decoder.is_finished() && !decoder.is_reusable());
                decoder.push(&wire.as_bytes()[split..]).unwrap();
                assert_eq!((decoder.is_finished(), decoder.is_reusable()), (true, reusable));
                assert_eq!(decoder.take_head().unwrap().status(), status);
                assert_eq!(decoder.take_data(), data);
                assert_eq!(decoder.push(b"H"), Err(Unusual("bytes after its end")));
            }
        }
    }

    #[test]
    fn an_answer_whose_end_is_in_doubt_is_refused() {
        let head = |status, headers: &str| format!("HTTP/1.1 {status} X\r\n{headers}\r\n\r\n");
        for (wire, why) in [
            (head(200, "A: b"), "no length"),
            (head(200, "Content-Length: 1\r\nContent-Length: 1"), "an unclear length"),
            (head(200, "Content-Length: 1\r\nTransfer-Encoding: chunked"), "an unclear length"),
            (head(200, "Content-Length: +1"), "an unclear length"),
            (head(200, "Content-Length: 99999999999999999999"), "an unclear length"),
            (head(200, "Transfer-Encoding: gzip, chunked"), "an unclear length"),
            (head(200, "Content-Length : 1"), "a bad head"),
            (head(200, "A: b\nContent-Length: 1"), "a misplaced line break"),
            (head(200, &"A".repeat(MAX_HEAD_BYTES)), "too much text"),
            (head(100, "Content-Length: 1"), "its status"),
            (head(304, "Content-Length: 1"), "its status"),
            (head(408, "Content-Length: 0"), "its status"),
            ("HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n".into(), "a bad head"),
            (format!("{CHUNKED}\r\n"), "a bad chunk size"),
            (format!("{CHUNKED}1\r\nab\r\n"), "a misplaced line break"),
        ] {
            assert_eq!(decode(&wire).err(), Some(Unusual(why)), "{wire:.99}");
        }
    }
}
