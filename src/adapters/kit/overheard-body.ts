import type { IncomingMessage } from 'node:http'
import { Collector } from '../../http/memory/collector.js'
import type { Parsed } from './node-request.js'

const OVERHEARD = Symbol('unavez.overheard')
type Marked = { [OVERHEARD]?: Parsed }

/**
 * A copy of the bytes that a parser reads. When a whole app is guarded, its parsers come before the guard, and what they
 * make cannot be compared as well: large numbers are rounded, uploads lie elsewhere, and validators fill in defaults.
 */
export class OverheardBody {
  private copy: Collector | undefined

  constructor(
    private readonly raw: IncomingMessage,
    limit: number,
  ) {
    if (raw.readableDidRead) return
    this.copy = new Collector()
    // A listener for 'data' would start the flow, and the parser would miss the beginning.
    const { emit } = raw
    const overhear = (name: string, ...args: unknown[]): boolean => {
      if (name === 'data' && this.copy && this.copy.size <= limit) this.copy.add(this.bytesOf(args[0]))
      return Reflect.apply(emit, raw, [name, ...args])
    }
    raw.emit = overhear
  }

  /** Leaves the copy for `parsedOrOverheard`, if it is whole. */
  keep(): void {
    if (this.copy && this.raw.readableEnded) (this.raw as Marked)[OVERHEARD] = { rawBody: this.copy.bytes }
    this.drop()
  }

  drop(): void {
    this.copy = undefined
  }

  private bytesOf(data: unknown): Buffer {
    return typeof data === 'string' ? Buffer.from(data, this.raw.readableEncoding ?? 'utf8') : (data as Buffer)
  }
}

/** The best that is left of a body that has been read. */
export function parsedOrOverheard(raw: IncomingMessage, parsed: Parsed): Parsed {
  return (parsed.rawBody === undefined && (raw as Marked)[OVERHEARD]) || parsed
}
