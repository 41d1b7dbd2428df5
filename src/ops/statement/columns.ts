/** Lists that lie outside the heap, which V8 lets grow to several times what it holds. */

const CHUNK_BYTES = 1024 * 1024

/** Whole numbers from 0 to 2^32 - 1. */
export class Numbers {
  private values = new Uint32Array(1024)
  length = 0

  /** Gives its place in the list. */
  add(value: number): number {
    if (this.length === this.values.length) {
      const larger = new Uint32Array(2 * this.length)
      larger.set(this.values)
      this.values = larger
    }
    this.values[this.length] = value
    return this.length++
  }

  at(place: number): number {
    return this.values[place] ?? 0
  }

  all(): Uint32Array {
    return this.values.subarray(0, this.length)
  }
}

export class Texts {
  private readonly chunks: Buffer[] = []
  private readonly chunkPlaces = new Numbers()
  private readonly ends = new Numbers()
  private used = 0

  /** Gives its place in the list. */
  add(text: string): number {
    const most = 3 * text.length
    let chunk = this.chunks.at(-1)
    if (!chunk || this.used + most > chunk.length) {
      chunk = Buffer.allocUnsafe(Math.max(most, CHUNK_BYTES))
      this.chunks.push(chunk)
      this.used = 0
    }
    this.used += chunk.write(text, this.used)
    this.chunkPlaces.add(this.chunks.length - 1)
    return this.ends.add(this.used)
  }

  at(place: number): string {
    const chunkPlace = this.chunkPlaces.at(place)
    const start = this.chunkPlaces.at(place - 1) === chunkPlace ? this.ends.at(place - 1) : 0
    return (this.chunks[chunkPlace] as Buffer).toString('utf8', start, this.ends.at(place))
  }
}
