/** Gathering a body from its chunks. */
import type { Readable } from 'node:stream'
import { nextTurn } from '../../fingerprint/paced.js'

/** A body up to this size is not counted and never waits. It costs about as much as its connection does. */
export const SMALL_BYTES = 16 * 1024

const EMPTY = Buffer.alloc(0)

/** Gathers a body in one buffer. A list of its chunks would cost hundreds of bytes for each, however small it is. */
export class Collector {
  size = 0
  private buffer: Buffer = EMPTY

  /** `expected` is the size that the body is said to have. */
  constructor(private readonly expected = 0) {}

  /** The first chunk is kept as it is, so its owner must not change it. */
  add(chunk: Buffer): void {
    const size = this.size + chunk.length
    if (this.size === 0) this.buffer = chunk
    else {
      if (size > this.buffer.length) {
        const grown = Buffer.allocUnsafe(size <= this.expected ? this.expected : 2 * size)
        this.buffer.copy(grown, 0, 0, this.size)
        this.buffer = grown
      }
      this.buffer.set(chunk, this.size)
    }
    this.size = size
  }

  get bytes(): Buffer {
    return this.size === this.buffer.length ? this.buffer : this.buffer.subarray(0, this.size)
  }

  /** Gives the bytes, and starts again. */
  take(): Buffer {
    const { bytes } = this
    this.buffer = EMPTY
    this.size = 0
    return bytes
  }
}

/** Asks for room for a body to grow to this size. False if there is none. */
export type MakeRoom = (bytes: number) => boolean | Promise<boolean>

/** Gathers a body within the room that it is given. */
export class Intake extends Collector {
  private room = SMALL_BYTES
  private readonly declared: number
  private waiting: Promise<boolean> | undefined

  /** `declared` is the Content-Length, if there is one. */
  constructor(
    declared: unknown,
    private readonly limit: number,
    private readonly makeRoom: MakeRoom = () => true,
  ) {
    super(Number(declared) <= limit ? Number(declared) : 0)
    this.declared = Number(declared) || 0
  }

  get isTooLarge(): boolean {
    return this.size > this.limit
  }

  /** Whether more may be read. A body of unknown size gets its room in steps, since most such bodies are not large. */
  mayGoOn(): boolean | Promise<boolean> {
    if (this.waiting || this.size <= this.room) return this.waiting ?? true
    this.room = Math.min(this.limit, this.size <= this.declared ? this.declared : 2 * this.size)
    const granted = this.makeRoom(this.room)
    if (typeof granted === 'boolean') return granted
    this.waiting = granted.finally(() => {
      this.waiting = undefined
    })
    return this.waiting
  }
}

/** A copy of a response that is leaving as it is made. It never holds the response up: with no room, it is dropped. */
export class ResponseCopy extends Collector {
  isWhole = true

  constructor(
    private readonly limit: number,
    private readonly hasRoom: (bytes: number) => boolean,
  ) {
    super()
  }

  override add(chunk: Buffer): void {
    const size = this.size + chunk.length
    this.isWhole &&= size <= this.limit && (size <= SMALL_BYTES || this.hasRoom(size))
    if (this.isWhole) super.add(chunk)
    else this.take()
  }
}

/** As much of a request or a response that Node receives as `chunkPacer` needs. */
interface NodeMessage extends Pick<Readable, 'readableLength' | 'readableHighWaterMark'> {
  readonly httpVersionMajor: number
  readonly complete: boolean
  readonly socket: Readable
}

/** Reading so many takes a few milliseconds. */
export const CHUNKS_IN_A_TURN = 1024

/**
 * Returns what to call at each chunk of a message. Node reads up to 2 MiB from a connection in one turn, which in chunks
 * of one byte takes most of a second. So a connection that has brought many chunks rests until its next turn.
 */
export function chunkPacer(message: NodeMessage): () => void {
  let chunks = 0
  let isResting = false
  return () => {
    // HTTP/2 has flow control of its own, and its streams share the connection.
    if (++chunks < CHUNKS_IN_A_TURN || isResting || message.httpVersionMajor !== 1) return
    const { socket } = message
    // A request that a test or a serverless platform made up has no real connection.
    if (typeof socket?.pause !== 'function') return
    // Pausing the message would only pile its chunks up. The message resumes its socket whenever it runs dry.
    const pause = (): void => void socket.pause()
    isResting = true
    socket.on('resume', pause).pause()
    void nextTurn().then(() => {
      socket.off('resume', pause)
      if (message.readableLength < message.readableHighWaterMark || message.complete) socket.resume()
      chunks = 0
      isResting = false
    })
  }
}
