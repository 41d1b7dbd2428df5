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
