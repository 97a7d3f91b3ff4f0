//! The stream to the next stage.

use prost::Message as _;
use spillway_proto::stage_frame::Kind;
use spillway_proto::stage_link_client::StageLinkClient;
use spillway_proto::{Handshake, Security, StageFrame, StageMessage, cause, refusal, stage_message};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::shm_queue::Writer;
use super::{Message, QUEUE, RingError, caller};

/// Values of hidden states in a frame. A large step's pieces are on the wire while later ones are still being copied.
const PIECE: usize = 64 << 10;

pub struct Outbound {
    /// `None` is a wake-up.
    queue: mpsc::Sender<Option<Message>>,
    memory: Option<Writer>,
    sent: u64,
    pub loss: StreamEnd,
}

impl Outbound {
    /// With `shares`, it offers the other stage shared memory.
    pub async fn dial(
        security: &Security,
        address: &str,
        mut handshake: Handshake,
        shares: bool,
    ) -> Result<Self, RingError> {
        let who = format!("stage {} at {address}", handshake.index + 1);
        let unreached = format!("cannot be reached from stage {}", caller(&handshake));
        let channel =
            security.channel(address).map_err(|error| RingError::new(format!("{who} has no address: {error}")))?;
        handshake.memory_key = fastrand::u64(..);
        let shared = shares.then(|| Writer::create(handshake.memory_key)).and_then(|made| {
            made.inspect_err(|error| tracing::debug!("there is no shared memory to offer {who}: {error}")).ok()
        });
        let name = shared.as_ref().and_then(|(_, file)| file.file_name()?.to_str());
        handshake.memory_file = name.unwrap_or_default().into();

        let (frames, stream) = mpsc::channel(4);
        let send = async move |kind| frames.send(StageFrame { kind: Some(kind) }).await.ok();
        send(Kind::Handshake(handshake)).await;
        let unreachable = |status| explain(&who, &unreached, Some(status));
        let mut replies = StageLinkClient::new(channel).pass(ReceiverStream::new(stream)).await.map_err(unreachable)?;
        let accepted = replies.get_mut().message().await.map_err(unreachable)?.unwrap_or_default();

        let ((queue, mut queued), (losing, loss)) = (mpsc::channel(QUEUE), watch::channel(None));
        tokio::spawn(async move {
            let pump = async move {
                while let Some(message) = queued.recv().await {
                    let Some(Message { stage_message, hidden }) = message else {
                        send(Kind::Wake(true)).await?;
                        continue;
                    };
                    send(Kind::StageMessage(stage_message)).await?;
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
        let memory = shared.filter(|_| accepted.shares_memory).map(|(writer, _)| writer);
        Ok(Self { queue, memory, sent: 0, loss: StreamEnd(loss) })
    }

    pub fn shares_memory(&self) -> bool {
        self.memory.is_some()
    }

    /// It does not wait for the other stage.
    pub fn send(&mut self, kind: stage_message::Kind, hidden: Vec<f32>) {
        let stage_message = StageMessage { number: self.sent, hidden_values: hidden.len() as u64, kind: Some(kind) };
        self.sent += 1;
        let shared = self.memory.as_mut().and_then(|memory| {
            memory.push([&stage_message.encode_to_vec(), bytemuck::cast_slice(&hidden)]).then(|| memory.must_wake())
        });
        let _ = match shared {
            Some(false) => Ok(()),
            Some(true) => self.queue.blocking_send(None),
            None => self.queue.blocking_send(Some(Message { stage_message, hidden })),
        };
    }
}

/// Why the stream has ended, once it has.
#[derive(Clone)]
pub struct StreamEnd(watch::Receiver<Option<RingError>>);

impl StreamEnd {
    /// Gives up on the work if the stream ends. That comes first, as it has a reason where the inlet has only silence.
    pub async fn unless<T>(&mut self, work: impl Future<Output = Result<T, RingError>>) -> Result<T, RingError> {
        tokio::select! {
            biased;
            loss = self.0.wait_for(Option::is_some) => Err(loss.ok().and_then(|it| it.clone()).unwrap_or_else(RingError::stopping)),
            outcome = work => outcome,
        }
    }
}

/// A stage that ends the call itself words the reason in full, as that may lie further round the ring.
fn explain(who: &str, happened: &str, status: Option<Status>) -> RingError {
    let Some(status) = status else { return RingError::new(format!("{who} has left the group")) };
    if let code @ (Code::Aborted | Code::FailedPrecondition) = status.code() {
        return RingError { why: status.message().into(), is_refusal: code == Code::FailedPrecondition };
    }
    if let Some(refusal) = refusal(&status) {
        return RingError { why: format!("{who} {happened}: {}", refusal.reason_of("that stage")), is_refusal: true };
    }
    RingError::new(format!("{who} {happened}: {}", cause(&status)))
}
