//! Sending tasks to other servers, on a thread per server, so that a slow or cut link holds up only itself.

use mio::Waker;
use scalebox_engine::Input;
use scalebox_model::AppId;
use scalebox_protocol::{Delivery, DeliveryAnswer, JoinToken, RefusalKind, RemoteClient, ask};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

pub(crate) struct Senders {
    waker: Arc<Waker>,
    /// Each server's thread, with the token that it dials with.
    threads: BTreeMap<String, (String, Sender<(AppId, Delivery)>)>,
    answers: (Sender<Input>, Receiver<Input>),
}

impl Senders {
    pub fn new(waker: Arc<Waker>) -> Self {
        Self { waker, threads: BTreeMap::new(), answers: channel() }
    }

    pub fn deliver(&mut self, app: AppId, server: String, token: String, delivery: Delivery) {
        if self.threads.get(&server).is_none_or(|(known, _)| *known != token) {
            match self.start(server.clone(), token.clone()) {
                Ok(deliveries) => self.threads.insert(server.clone(), (token, deliveries)),
                Err(error) => {
                    let answer = Err(RefusalKind::Unreachable.because(format!("cannot start a thread: {error}")));
                    let input = Input::Delivered { app, server, last: last_number(&delivery), answer };
                    return drop((self.answers.0.send(input), self.waker.wake()));
                }
            };
        }
        self.threads[&server].1.send((app, delivery)).expect("the thread runs until its channel is closed");
    }

    pub fn next_answer(&self) -> Option<Input> {
        self.answers.1.try_recv().ok()
    }

    fn start(&self, server: String, token: String) -> std::io::Result<Sender<(AppId, Delivery)>> {
        let (sender, deliveries) = channel::<(AppId, Delivery)>();
        let (waker, answers) = (self.waker.clone(), self.answers.0.clone());
        std::thread::Builder::new().spawn(move || {
            let mut client = None;
            for (app, delivery) in deliveries {
                let last = last_number(&delivery);
                let answer = send(&mut client, &token, delivery);
                let _server_has_gone =
                    (answers.send(Input::Delivered { app, server: server.clone(), last, answer }), waker.wake());
            }
        })?;
        Ok(sender)
    }
}

fn last_number(delivery: &Delivery) -> u64 {
    delivery.first + delivery.tasks.len() as u64 - 1
}

fn send(kept: &mut Option<RemoteClient>, token: &str, delivery: Delivery) -> DeliveryAnswer {
    let dial = || RemoteClient::dial(&token.parse::<JoinToken>().map_err(|error| RefusalKind::Invalid.because(error))?);
    let mut client = kept.take().map_or_else(dial, Ok)?;
    let answer = client.call(ask::Deliver(delivery));
    let answer = answer.map_err(|error| RefusalKind::Unreachable.because(format!("the link broke: {error}")))?;
    *kept = Some(client);
    answer
}
