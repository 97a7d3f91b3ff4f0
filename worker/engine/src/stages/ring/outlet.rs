//! The stream to the next stage.

use prost::Message as _;
use spillway_proto::parcel::Kind;
use spillway_proto::stage_link_client::StageLinkClient;
use spillway_proto::{Greeting, Parcel, Relay, Security, cause, refusal, relay};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::memory::Writer;
use super::{Lost, Message, QUEUE, caller};

/// Values of hidden states in a parcel. A large step's pieces are on the wire while later ones are still being copied.
const PIECE: usize = 64 << 10;

pub struct Outlet {
    /// `None` rings the bell.
    queue: mpsc::Sender<Option<Message>>,
    memory: Option<Writer>,
    sent: u64,
    pub loss: Loss,
}

impl Outlet {
    /// With `shares`, it offers the other stage shared memory.
    pub async fn dial(security: &Security, address: &str, mut greeting: Greeting, shares: bool) -> Result<Self, Lost> {
        let who = format!("stage {} at {address}", greeting.index + 1);
        let unreached = format!("cannot be reached from stage {}", caller(&greeting));
        let channel = security.channel(address).map_err(|error| Lost::new(format!("{who} has no address: {error}")))?;
        greeting.memory_key = fastrand::u64(..);
        let offer = shares.then(|| Writer::create(greeting.memory_key)).and_then(|made| {
            made.inspect_err(|error| tracing::debug!("there is no shared memory to offer {who}: {error}")).ok()
        });
        let name = offer.as_ref().and_then(|(_, file)| file.file_name()?.to_str());
        greeting.memory_file = name.unwrap_or_default().into();

        let (parcels, stream) = mpsc::channel(4);
        let send = async move |kind| parcels.send(Parcel { kind: Some(kind) }).await.ok();
        send(Kind::Greeting(greeting)).await;
        let unreachable = |status| explain(&who, &unreached, Some(status));
        let mut replies = StageLinkClient::new(channel).pass(ReceiverStream::new(stream)).await.map_err(unreachable)?;
        let welcome = replies.get_mut().message().await.map_err(unreachable)?.unwrap_or_default();

        let ((queue, mut queued), (losing, loss)) = (mpsc::channel(QUEUE), watch::channel(None));
        tokio::spawn(async move {
            let pump = async move {
                while let Some(message) = queued.recv().await {
                    let Some(Message { relay, hidden }) = message else {
                        send(Kind::Bell(true)).await?;
                        continue;
                    };
                    send(Kind::Relay(relay)).await?;
                    for piece in hidden.chunks(PIECE) {
                        send(Kind::Hidden(bytemuck::cast_slice(piece).to_vec())).await?;
                    }
                }
                Some(())
            };
            tokio::select! {
                // If the stream is gone, the replies say why.
                Some(()) = pump => {}
                reply = replies.get_mut().message() => drop(losing.send(Some(explain(&who, "is lost", reply.err())))),
            }
        });
        let memory = offer.filter(|_| welcome.shares_memory).map(|(writer, _)| writer);
        Ok(Self { queue, memory, sent: 0, loss: Loss(loss) })
    }

    pub fn shares_memory(&self) -> bool {
        self.memory.is_some()
    }

    /// It does not wait for the other stage.
    pub fn send(&mut self, kind: relay::Kind, hidden: Vec<f32>) {
        let relay = Relay { number: self.sent, hidden_values: hidden.len() as u64, kind: Some(kind) };
        self.sent += 1;
        let shared = self.memory.as_mut().and_then(|memory| {
            memory.push([&relay.encode_to_vec(), bytemuck::cast_slice(&hidden)]).then(|| memory.must_wake())
        });
        let _ = match shared {
            Some(false) => Ok(()),
            Some(true) => self.queue.blocking_send(None),
            None => self.queue.blocking_send(Some(Message { relay, hidden })),
        };
    }
}

/// Why the stream has ended, once it has.
#[derive(Clone)]
pub struct Loss(watch::Receiver<Option<Lost>>);

impl Loss {
    /// Gives up on the work if the stream ends. That comes first, as it has a reason where the inlet has only silence.
    pub async fn unless<T>(&mut self, work: impl Future<Output = Result<T, Lost>>) -> Result<T, Lost> {
        tokio::select! {
            biased;
            loss = self.0.wait_for(Option::is_some) => Err(loss.ok().and_then(|it| it.clone()).unwrap_or_else(Lost::stopping)),
            outcome = work => outcome,
        }
    }
}

/// A stage that ends the call itself words the reason in full, as that may lie further round the ring.
fn explain(who: &str, happened: &str, status: Option<Status>) -> Lost {
    let Some(status) = status else { return Lost::new(format!("{who} has left the group")) };
    if let code @ (Code::Aborted | Code::FailedPrecondition) = status.code() {
        return Lost { why: status.message().into(), is_refusal: code == Code::FailedPrecondition };
    }
    if let Some(refusal) = refusal(&status) {
        return Lost { why: format!("{who} {happened}: {}", refusal.reason_of("that stage")), is_refusal: true };
    }
    Lost::new(format!("{who} {happened}: {}", cause(&status)))
}
