//! The stream from the stage before, and the service that takes its call.

use prost::Message as _;
use spillway_proto::stage_frame::Kind;
use spillway_proto::stage_link_server::StageLink;
use spillway_proto::{Handshake, HandshakeReply, StageFrame, StageMessage};
use tokio::sync::mpsc::error::{TryRecvError, TrySendError};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Streaming};

use super::shm_queue::Reader;
use super::{MAX_HIDDEN_VALUES, Message, QUEUE, RingError, caller};
use crate::StageConfig;
use crate::status::Status;

type Reply = Result<HandshakeReply, tonic::Status>;
/// A whole message, a wake-up, or why nothing more comes.
type Arrival = Result<Option<Message>, String>;

pub struct Inbound {
    pub ring: u64,
    /// The stage before, counted from 1.
    from: usize,
    arrivals: Receiver<Arrival>,
    replies: Sender<Reply>,
    memory: Option<Reader>,
    /// The oldest message of the stream and that of the shared memory, until it is their turn.
    held: [Option<Message>; 2],
    received: u64,
}

impl Inbound {
    /// The next message, if it has come.
    pub fn poll(&mut self) -> Result<Option<Message>, RingError> {
        while self.held[0].is_none() {
            match self.arrivals.try_recv() {
                Err(TryRecvError::Empty) => break,
                arrival => self.hold(arrival.ok())?,
            }
        }
        if let (None, Some(memory)) = (&self.held[1], &mut self.memory)
            && let Some((bytes, hidden)) = memory.pop().map_err(|error| lost(self.from, error))?
        {
            let stage_message = StageMessage::decode(&*bytes).map_err(|error| lost(self.from, error))?;
            self.held[1] = Some(Message { stage_message, hidden });
        }
        let due = self.held.iter_mut().find_map(|held| held.take_if(|held| held.stage_message.number == self.received));
        // What was put in shared memory before a message was sent on the stream is there to be seen by now.
        if due.is_none() && self.held[0].is_some() {
            return Err(lost(self.from, format_args!("its message {} never came", self.received)));
        }
        self.received += u64::from(due.is_some());
        Ok(due)
    }

    /// Sleeps until the next message has come.
    pub async fn receive(&mut self) -> Result<Message, RingError> {
        loop {
            self.memory.iter().for_each(Reader::announce_sleep);
            if let Some(message) = self.poll()? {
                return Ok(message);
            }
            let arrival = self.arrivals.recv().await;
            self.hold(arrival)?;
        }
    }

    fn hold(&mut self, arrival: Option<Arrival>) -> Result<(), RingError> {
        self.held[0] = arrival.ok_or_else(RingError::stopping)?.map_err(|why| lost(self.from, why))?;
        Ok(())
    }

    /// Tells the stage before why the ring is gone.
    pub fn end(&self, loss: &RingError) {
        let code = if loss.is_refusal { Code::FailedPrecondition } else { Code::Aborted };
        let _ = self.replies.try_send(Err(tonic::Status::new(code, &loss.why)));
    }
}

fn lost(stage: usize, why: impl std::fmt::Display) -> RingError {
    RingError::new(format!("stage {stage} is lost: {why}"))
}

/// Hands each call of the stage before to the device thread.
pub struct LinkService {
    pub stage: StageConfig,
    pub status: Status,
    pub calls: Sender<Inbound>,
}

impl LinkService {
    fn refusal(&self, handshake: &Handshake) -> Option<String> {
        let StageConfig { group, index, count, address, .. } = &self.stage;
        let place = |group: &str, index, count| format!("stage {} of {count} in group {group}", index + 1);
        let (own, wanted) =
            (place(group, *index, *count), place(&handshake.group, handshake.index as usize, handshake.count as usize));
        if own != wanted {
            return Some(format!("the worker at {address} is {own}, not {wanted}"));
        }
        self.status.watch().borrow().draining.then(|| format!("stage {} is stopping", index + 1))
    }
}

#[tonic::async_trait]
impl StageLink for LinkService {
    type PassStream = ReceiverStream<Reply>;

    async fn pass(&self, call: Request<Streaming<StageFrame>>) -> tonic::Result<Response<Self::PassStream>> {
        let mut frames = call.into_inner();
        let Some(StageFrame { kind: Some(Kind::Handshake(handshake)) }) = frames.message().await? else {
            return Err(tonic::Status::invalid_argument("the first frame must be a handshake"));
        };
        if let Some(why) = self.refusal(&handshake) {
            return Err(tonic::Status::aborted(why));
        }
        let StageConfig { index, stream_only, .. } = self.stage;
        let memory = (!stream_only).then(|| Reader::open(&handshake.memory_file, handshake.memory_key)).flatten();
        let ((replies, stream), (arrived, arrivals)) = (mpsc::channel(2), mpsc::channel(QUEUE));
        let _ = replies.try_send(Ok(HandshakeReply { shares_memory: memory.is_some() }));
        let (ring, from) = (handshake.ring, caller(&handshake));
        let inbound = Inbound { ring, from, arrivals, replies, memory, held: [None, None], received: 0 };
        self.calls.try_send(inbound).map_err(|error| {
            tonic::Status::aborted(match error {
                TrySendError::Full(_) => format!("stage {} is busy", index + 1),
                TrySendError::Closed(_) => {
                    format!("stage {} cannot serve: {}", index + 1, self.status.watch().borrow().reason)
                }
            })
        })?;
        tokio::spawn(async move {
            loop {
                let arrival = tokio::select! {
                    arrival = next(&mut frames) => arrival,
                    () = arrived.closed() => break,
                };
                let ends = arrival.is_err();
                if arrived.send(arrival).await.is_err() || ends {
                    break;
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

async fn next(frames: &mut Streaming<StageFrame>) -> Arrival {
    let mut frame = async || match frames.message().await {
        Ok(Some(frame)) => Ok(frame.kind),
        Ok(None) | Err(_) => Err("its stream ended".to_owned()),
    };
    let stage_message = match frame().await? {
        Some(Kind::Wake(_)) => return Ok(None),
        Some(Kind::StageMessage(stage_message)) if stage_message.hidden_values <= MAX_HIDDEN_VALUES as u64 => {
            stage_message
        }
        _ => return Err("it sent a frame that is out of turn or too large".into()),
    };
    let mut hidden = vec![0.0; stage_message.hidden_values as usize];
    let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut hidden);
    while !rest.is_empty() {
        let misfit = "its hidden states are not as long as it said";
        let Some(Kind::Hidden(piece)) = frame().await? else { return Err(misfit.into()) };
        rest.split_off_mut(..piece.len()).ok_or(misfit)?.copy_from_slice(&piece);
    }
    Ok(Some(Message { stage_message, hidden }))
}
