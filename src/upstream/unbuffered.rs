//! A TLS connection for requests and answers that alternate, decrypted where the socket put them.
//!
//! rustls' own buffer takes 4 KiB at a time, and grows and shrinks again for every large record.

use std::sync::Arc;

use futures_util::FutureExt;
use rustls::{
    ClientConfig,
    client::UnbufferedClientConnection,
    pki_types::ServerName,
    unbuffered::{ConnectionState, UnbufferedStatus},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tower::BoxError;

const INPUT_BYTES: usize = 32 << 10;
const MAX_RECORD: usize = 18 << 10;

/// rustls limits a handshake message to half of this, but not the records that it is spread over.
const MAX_UNFINISHED: usize = 128 << 10;

/// For a key update and a last record's framing. Whole records add less than 1/256 to their data.
const OVERHEAD: usize = 256;

pub struct Unbuffered {
    tcp: TcpStream,
    session: UnbufferedClientConnection,
    /// What has been read and is not yet a whole record or handshake message.
    input: Vec<u8>,
    output: Vec<u8>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Handshaking,
    Open,
    Closed,
}

impl Unbuffered {
    pub async fn handshake(
        tcp: TcpStream,
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
    ) -> Result<Self, BoxError> {
        let mut tls = Self {
            tcp,
            session: UnbufferedClientConnection::new(config, name)?,
            input: Vec::with_capacity(INPUT_BYTES),
            output: Vec::new(),
            state: State::Handshaking,
        };
        tls.advance(None, unasked).await?;
        while tls.state == State::Handshaking {
            tls.receive(unasked).await?;
        }
        Ok(tls)
    }

    /// Fails if the server has closed or spoken since its last answer.
    pub async fn send(&mut self, request: &[u8]) -> Result<(), BoxError> {
        while let Some(read) = self.read().now_or_never() {
            read?;
            self.advance(None, unasked).await?;
        }
        if !self.input.is_empty() {
            return unasked(&self.input);
        }
        self.advance(Some(request), unasked).await
    }

    /// Waits for the socket, and gives `sink` whatever that completes.
    pub async fn receive(
        &mut self,
        sink: impl FnMut(&[u8]) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        self.read().await?;
        self.advance(None, sink).await
    }

    async fn read(&mut self) -> Result<(), BoxError> {
        if self.state == State::Closed || self.tcp.read_buf(&mut self.input).await? == 0 {
            return Err("it closed".into());
        }
        Ok(())
    }

    /// Decrypts every whole record, then sends what rustls has to say, and `request`.
    async fn advance(
        &mut self,
        request: Option<&[u8]>,
        mut sink: impl FnMut(&[u8]) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let mut used = 0;
        self.state = loop {
            let UnbufferedStatus { discard, state } =
                self.session.process_tls_records(&mut self.input[used..]);
            used += discard;
            match state? {
                ConnectionState::ReadTraffic(mut records) => {
                    while let Some(record) = records.next_record().transpose()? {
                        used += record.discard;
                        sink(record.payload)?;
                    }
                }
                ConnectionState::EncodeTlsData(mut message) => {
                    append(&mut self.output, MAX_RECORD, |room| message.encode(room))?;
                }
                ConnectionState::TransmitTlsData(queued) => queued.done(),
                ConnectionState::WriteTraffic(mut writer) => {
                    if let Some(request) = request {
                        let len = request.len() + request.len() / 256 + OVERHEAD;
                        append(&mut self.output, len, |room| writer.encrypt(request, room))?;
                    }
                    break State::Open;
                }
                ConnectionState::BlockedHandshake => break State::Handshaking,
                _ => break State::Closed,
            }
        };
        self.input.drain(..used);
        if self.input.len() > MAX_UNFINISHED {
            return Err("a handshake message that does not end".into());
        }
        self.tcp.write_all(&self.output).await?;
        self.output.clear();
        Ok(())
    }
}

fn unasked(_: &[u8]) -> Result<(), BoxError> {
    Err("it spoke unasked".into())
}

/// Lets `write` add up to `room` bytes.
fn append<E>(
    output: &mut Vec<u8>,
    room: usize,
    write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
) -> Result<(), E> {
    let start = output.len();
    output.resize(start + room, 0);
    write(&mut output[start..]).map(|written| output.truncate(start + written))
}

#[cfg(test)]
mod tests {
    use rustls::{
        RootCertStore, ServerConfig, SupportedProtocolVersion,
        crypto::aws_lc_rs::default_provider,
        version::{TLS12, TLS13},
    };
    use tokio::net::TcpListener;
    use tokio_rustls::{TlsAcceptor, server::TlsStream};

    use super::*;

    type Server = TlsStream<TcpStream>;

    fn trusting(roots: RootCertStore) -> Arc<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        builder.with_root_certificates(roots).with_no_client_auth().into()
    }

    /// The server's certificate has so many names that it outgrows the input buffer.
    async fn connect(
        version: &'static SupportedProtocolVersion,
        name: &'static str,
    ) -> Result<(Unbuffered, Server), BoxError> {
        let names = Vec::from_iter((0..3000).map(|n| format!("server-{n}")));
        let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed(names)?;
        assert!(cert.der().len() > INPUT_BYTES);
        let mut roots = RootCertStore::empty();
        roots.add(cert.der().clone())?;
        let server = ServerConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[version])?
            .with_no_client_auth()
            .with_single_cert(vec![cert.into()], signing_key.into())?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let tcp = TcpStream::connect(listener.local_addr()?).await?;
        let (client, server) = tokio::join!(
            Unbuffered::handshake(tcp, trusting(roots), name.try_into()?),
            TlsAcceptor::from(Arc::new(server)).accept(listener.accept().await?.0),
        );
        Ok((client?, server?))
    }

    async fn exchange(client: &mut Unbuffered, server: &mut Server, request: &[u8], answer: &[u8]) {
        let ask = async {
            client.send(request).await.unwrap();
            assert!(receive(client, answer.len()).await.unwrap() == answer);
        };
        let serve = async {
            let mut heard = vec![0; request.len()];
            server.read_exact(&mut heard).await.unwrap();
            assert!(heard == request);
            server.write_all(answer).await.unwrap();
            server.flush().await.unwrap();
        };
        tokio::join!(ask, serve);
    }

    async fn receive(client: &mut Unbuffered, len: usize) -> Result<Vec<u8>, BoxError> {
        let mut answer = Vec::new();
        while answer.len() < len {
            client.receive(|data| Ok(std::io::Write::write_all(&mut answer, data)?)).await?;
        }
        Ok(answer)
    }

    /// The records for `data`, for a test to send as it likes.
    fn seal(server: &mut Server, data: &[u8]) -> Vec<u8> {
        let (session, mut wire) = (server.get_mut().1, Vec::new());
        std::io::Write::write_all(&mut session.writer(), data).unwrap();
        session.write_tls(&mut wire).unwrap();
        wire
    }

    #[tokio::test]
    async fn exchanges_of_any_size_arrive_whole_across_key_updates() {
        for version in [&TLS12, &TLS13] {
            let (mut client, mut server) = connect(version, "server-0").await.unwrap();
            for len in [1, 16 << 10, (16 << 10) + 1, 1 << 20, 21_000] {
                let data = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(len));
                exchange(&mut client, &mut server, &data, &data).await;
                assert_eq!(server.get_mut().1.refresh_traffic_keys().is_ok(), version == &TLS13);
            }
        }
    }

    #[tokio::test]
    async fn a_server_of_another_name_is_refused() {
        let error = connect(&TLS13, "impostor").await.err().unwrap();
        assert!(matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))));
    }

    #[tokio::test]
    async fn a_handshake_message_cannot_be_spread_without_end() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tcp = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        // A ServerHello that announces 65,535 bytes, and sends them one to a record.
        let wire = [&[22, 3, 3, 0, 4, 2, 0, 255, 255][..], &[22, 3, 3, 0, 1, 0].repeat(30_000)];
        let (config, name) = (trusting(RootCertStore::empty()), "server-0".try_into().unwrap());
        let (client, _) = tokio::join!(Unbuffered::handshake(tcp, config, name), async {
            server.write_all(&wire.concat()).await?;
            server.shutdown().await
        });
        assert_eq!(client.err().unwrap().to_string(), "a handshake message that does not end");
    }

    #[tokio::test]
    async fn no_request_follows_even_part_of_a_record_that_nobody_asked_for() {
        for missing in [0, 1] {
            let (mut client, mut server) = connect(&TLS13, "server-0").await.unwrap();
            exchange(&mut client, &mut server, b"?", b"!").await;
            let wire = seal(&mut server, b"for someone else");
            server.get_mut().0.write_all(&wire[..wire.len() - missing]).await.unwrap();
            client.tcp.peek(&mut [0]).await.unwrap();
            assert_eq!(client.send(b"?").await.unwrap_err().to_string(), "it spoke unasked");
        }
    }

    #[tokio::test]
    async fn an_answer_survives_a_close_but_not_a_flipped_bit() {
        let (mut client, mut server) = connect(&TLS13, "server-0").await.unwrap();
        exchange(&mut client, &mut server, b"?", b"!").await;
        let mut wire = seal(&mut server, b"last");
        server.get_mut().1.send_close_notify();
        server.get_mut().1.write_tls(&mut wire).unwrap();
        server.get_mut().0.write_all(&wire).await.unwrap();
        assert_eq!(receive(&mut client, 4).await.unwrap(), b"last");
        assert_eq!(client.send(b"?").await.unwrap_err().to_string(), "it closed");

        let (mut client, mut server) = connect(&TLS13, "server-0").await.unwrap();
        exchange(&mut client, &mut server, b"?", b"!").await;
        let mut wire = seal(&mut server, b"last");
        wire[5] ^= 1;
        server.get_mut().0.write_all(&wire).await.unwrap();
        let error = receive(&mut client, 4).await.unwrap_err();
        assert_eq!(error.downcast_ref(), Some(&rustls::Error::DecryptError));
    }
}
