//! A `tower` layer made from an async function, so that each step of a request is only that.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use tower::{Layer, Service, layer::layer_fn};

use super::Server;

/// `function` gets the server, the request, and the rest of the stack.
pub fn step<F: Clone, S>(
    server: &Arc<Server>,
    function: F,
) -> impl Layer<S, Service = Step<F, S>> + use<F, S> {
    let server = server.clone();
    layer_fn(move |next| Step { server: server.clone(), function: function.clone(), next })
}

#[derive(Clone)]
pub struct Step<F, S> {
    server: Arc<Server>,
    function: F,
    next: S,
}

impl<F, S, Request, Answer, Response, Error> Service<Request> for Step<F, S>
where
    F: Fn(Arc<Server>, Request, S) -> Answer,
    Answer: Future<Output = Result<Response, Error>>,
    S: Clone,
{
    type Response = Response;
    type Error = Error;
    type Future = Answer;

    /// Load is shed per client, inside the steps. Back-pressure here would hold up all clients.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Answer {
        (self.function)(self.server.clone(), request, self.next.clone())
    }
}
