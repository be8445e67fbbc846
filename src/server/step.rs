//! A `tower` layer made from an async function, so that each step of a request is only that.

use std::task::{Context, Poll};

use tower::{Layer, Service, layer::layer_fn};

/// `function` gets its own `state`, the request, and the rest of the stack.
pub fn step<T: Clone, F: Clone, S>(
    state: T,
    function: F,
) -> impl Layer<S, Service = StepService<T, F, S>> {
    layer_fn(move |next| StepService { state: state.clone(), function: function.clone(), next })
}

#[derive(Clone)]
pub struct StepService<T, F, S> {
    state: T,
    function: F,
    next: S,
}

impl<T, F, S, Request, Answer, Response, Error> Service<Request> for StepService<T, F, S>
where
    T: Clone,
    F: Fn(T, Request, S) -> Answer,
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
        (self.function)(self.state.clone(), request, self.next.clone())
    }
}
