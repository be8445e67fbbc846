//! A streaming list that the apiserver serves. It is as dear as a list until its initial events end, and
//! only a watch after that.

use std::{
    io::{self, Write},
    time::Duration,
};

use flate2::write::MultiGzDecoder;
use http::Response;
use memchr::memmem;
use tokio::{sync::watch, time::timeout};

use super::forwarded_watch::INITIAL_EVENTS_TIME;
use crate::{
    api::{accept::is_gzip, render::INITIAL_EVENTS_END},
    http::Body,
};

/// After a longer pause the apiserver is not working on it: its caller does not read, or an aggregated
/// apiserver has left out the bookmark. The apiserver itself waits at most 3 s for its watch cache.
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// We inflate on the event loop. Real objects do not make this much of one frame, which has 16 KiB.
const MAX_INFLATED_FRAME: usize = 2 << 20;

/// Passes a streaming list on unchanged, and keeps `place` while its initial events flow.
pub fn holding_until_listed(
    response: Response<Body>,
    place: impl Send + 'static,
) -> Response<Body> {
    let (progress, news) = watch::channel(());
    // A body that is not being read is not polled, so a timer inside it would never fire.
    tokio::spawn(timeout(INITIAL_EVENTS_TIME, hold_while_there_is_news(place, news)));

    let search = EndSearch::default();
    // From 1.37 the apiserver compresses these, and starts a new member at each flush.
    let search: Box<dyn Write + Send> = if is_gzip(response.headers()) {
        Box::new(MultiGzDecoder::new(search))
    } else {
        Box::new(search)
    };
    let mut listing = Some(InitialEvents { search, progress });
    let on_data = move |data: &[u8]| drop(listing.take_if(|listing| !listing.go_on_after(data)));
    // The outer body keeps this measure apart from that of a later step.
    response.map(|body| Body::new(body.measured(on_data)))
}

async fn hold_while_there_is_news(_place: impl Send, mut news: watch::Receiver<()>) {
    while let Ok(Ok(())) = timeout(MAX_PAUSE, news.changed()).await {}
}

struct InitialEvents {
    /// It fails at their end, and at gzip that it cannot read, or not quickly.
    search: Box<dyn Write + Send>,
    progress: watch::Sender<()>,
}

impl InitialEvents {
    fn go_on_after(&mut self, data: &[u8]) -> bool {
        self.progress.send(()).is_ok()
            && self.search.write_all(data).is_ok()
            && self.search.flush().is_ok()
    }
}

/// Takes bytes up to the annotation of the closing bookmark, which is plain text in every encoding. An
/// object that quotes it only makes us give the place back early.
#[derive(Default)]
struct EndSearch {
    /// The last bytes so far, in which the annotation may have begun.
    tail: Vec<u8>,
    since_flush: usize,
}

impl Write for EndSearch {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.since_flush += data.len();
        if self.since_flush > MAX_INFLATED_FRAME {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.tail.extend_from_slice(data);
        if memmem::find(&self.tail, INITIAL_EVENTS_END.as_bytes()).is_some() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.tail.drain(..self.tail.len().saturating_sub(INITIAL_EVENTS_END.len()));
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.since_flush = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, io::Read, sync::Arc};

    use bytes::Bytes;
    use flate2::{Compression, read::GzEncoder};
    use futures_util::{StreamExt, stream};
    use http_body::Frame;
    use http_body_util::StreamBody;
    use tokio::time::sleep;

    use super::*;
    use crate::testing::{millis, seconds};

    const BOOKMARK: &str = r#"{"annotations":{"k8s.io/initial-events-end":"true"}}"#;

    /// A watch that sends these pieces and stays open, and a count of who has its place.
    fn watch(pieces: &[&[u8]], is_gzip: bool) -> (Body, Arc<()>) {
        let frame = |piece: &&[u8]| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(piece)));
        let frames = stream::iter(Vec::from_iter(pieces.iter().map(frame)));
        let body = Body::new(StreamBody::new(frames.chain(stream::pending())));
        let place = Arc::new(());
        let coding = if is_gzip { "gzip" } else { "identity" };
        let response = Response::builder().header("content-encoding", coding).body(body).unwrap();
        (holding_until_listed(response, place.clone()).into_body(), place)
    }

    async fn is_held(place: &Arc<()>) -> bool {
        sleep(millis(1)).await;
        Arc::strong_count(place) > 1
    }

    async fn expect(body: &mut Body, pieces: &[&[u8]]) {
        for piece in pieces {
            assert_eq!(body.chunk().await.unwrap().unwrap(), piece);
        }
    }

    fn encoded(text: &str, is_gzip: bool) -> Vec<u8> {
        if !is_gzip {
            return text.into();
        }
        let mut member = Vec::new();
        GzEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut member).unwrap();
        member
    }

    #[tokio::test(start_paused = true)]
    async fn the_place_lasts_until_the_bookmark_however_the_bytes_are_cut_or_compressed() {
        let objects =
            String::from_iter((0..9000).map(|number| format!("{{\"k8s.io/{number}\"}}\n")));
        for is_gzip in [false, true] {
            let initial = encoded(&objects, is_gzip).repeat(2);
            let last = encoded(&(objects.clone() + BOOKMARK), is_gzip);
            for size in [1, 7, 16 << 10, usize::MAX] {
                let initial = Vec::from_iter(initial.chunks(size));
                let last = Vec::from_iter(last.chunks(size));
                let later: &[&[u8]] = &[b"a later event"];
                let (mut body, place) = watch(&[&initial, &last, later].concat(), is_gzip);
                expect(&mut body, &initial).await;
                assert!(is_held(&place).await, "{is_gzip} {size}");
                expect(&mut body, &last).await;
                assert!(!is_held(&place).await, "{is_gzip} {size}");
                expect(&mut body, later).await;
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_list_keeps_its_place() {
        let piece = encoded(&"a".repeat(1 << 20), true);
        let pieces = &[&piece[..]; 5];
        let (mut body, place) = watch(pieces, true);
        expect(&mut body, pieces).await;
        assert!(is_held(&place).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_that_nobody_reads_soon_loses_its_place_and_goes_on() {
        let (mut body, place) = watch(&[b"an object"], false);
        sleep(seconds(4)).await;
        assert!(is_held(&place).await);
        sleep(seconds(1)).await;
        assert!(!is_held(&place).await);
        expect(&mut body, &[b"an object"]).await;
    }

    #[tokio::test(start_paused = true)]
    async fn events_without_a_bookmark_keep_the_place_for_a_minute() {
        let event: &[u8] = b"an event";
        let (mut body, place) = watch(&[event; 20], false);
        for second in (0..80).step_by(4) {
            expect(&mut body, &[event]).await;
            assert_eq!(is_held(&place).await, second < 60, "{second}");
            sleep(seconds(4)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn gzip_that_we_cannot_read_quickly_or_at_all_is_passed_on_and_keeps_no_place() {
        let dense = encoded(&"a".repeat(1 << 20), true).repeat(3);
        for first in [b"this is not gzip at all", &dense[..]] {
            let pieces = &[first, &encoded("an object", true)];
            let (mut body, place) = watch(pieces, true);
            expect(&mut body, pieces).await;
            assert!(!is_held(&place).await);
        }
    }
}
