import type { Finding } from '../../engine/events.js'
import type { Parts } from '../../engine/parts.js'
import type { KeyId } from '../../engine/storage/store.js'
import { type Contents, type CountName, DAY, DAYS_KEPT, Sheet, type Subject, sheetId, sheetOf } from './sheet.js'

const SAVE_EVERY_MS = 1000
const MOST_WRITERS = 200

/** A sheet's note. `writers` has the last batch of each of the latest processes, so that none is added twice. */
interface SheetNote extends Contents {
  readonly writers: readonly (readonly [writer: string, batch: number])[]
}

/** Counts that are on their way to one note. A batch whose write fails is sent again as it is. */
interface Batch {
  readonly number: number
  readonly id: KeyId
  readonly contents: Contents
  /** From this process's clock to the store's. */
  readonly shiftMs: number
}

/** Counts in memory, and adds its counts to the store's notes once a second. No request waits for it. */
export class Reporter {
  private readonly counted = new Map<number, Sheet>()
  private readonly unsaved = new Map<number, Batch>()
  private writer: string | undefined
  private batches = 0
  private cancelTimer: (() => void) | undefined
  private saving: Promise<void> = Promise.resolve()
  private isClosed = false

  constructor(private readonly parts: Pick<Parts, 'settings' | 'runtime' | 'records' | 'events'>) {}

  count(subject: Subject, name: CountName): void {
    this.sheetFor(subject).count(subject, name, this.parts.runtime.now())
  }

  /** A malformed key is never listed, since it may be anything. */
  list(subject: Subject, finding: Finding, key: string, record: KeyId): void {
    if (finding !== 'ranTwice' && finding !== 'reusedKey') return
    const storedAs = { tenant: record.tenant, key: record.key }
    this.sheetFor(subject).list({ ...subject, key, storedAs, finding, times: 1, lastSeen: this.parts.runtime.now() })
  }

  /** Saves what has been counted. Later counts are saved only by another call. */
  async close(): Promise<void> {
    this.isClosed = true
    this.cancelTimer?.()
    await this.save()
    if (this.hasWork) this.parts.events.fault('shutdown', "The report's latest counts could not be saved")
  }

  private get hasWork(): boolean {
    return this.counted.size > 0 || this.unsaved.size > 0
  }

  private sheetFor({ tenant }: Subject): Sheet {
    const number = sheetOf(tenant)
    const sheet = this.counted.get(number) ?? new Sheet()
    this.counted.set(number, sheet)
    this.saveSoon()
    return sheet
  }

  private saveSoon(): void {
    if (this.cancelTimer || this.isClosed || !this.parts.settings.background) return
    const save = async (): Promise<void> => {
      await this.save()
      this.cancelTimer = undefined
      if (this.hasWork) this.saveSoon()
    }
    this.cancelTimer = this.parts.runtime.after(SAVE_EVERY_MS, save, true)
  }

  /** A store's failure is reported where it happens, and the counts wait for the next try. */
  save(): Promise<void> {
    this.saving = this.saving.then(() => this.saveAll()).catch(() => {})
    return this.saving
  }

  private async saveAll(): Promise<void> {
    const { records, runtime } = this.parts
    if (!this.hasWork) return
    // Only the store's clock dates anything. This read of a note that is never written tells its time.
    const { now } = await records.readNote(sheetId(0, 0))
    const shiftMs = now - runtime.now()
    const saveSheet = async (number: number): Promise<void> => {
      await this.send(number)
      const contents = this.counted.get(number)?.contents()
      if (!contents) return
      this.counted.delete(number)
      this.unsaved.set(number, {
        number: ++this.batches,
        id: sheetId(Math.floor(now / DAY), number),
        contents,
        shiftMs,
      })
      await this.send(number)
    }
    await Promise.allSettled([...new Set([...this.unsaved.keys(), ...this.counted.keys()])].map(saveSheet))
  }

  private async send(sheetNumber: number): Promise<void> {
    const { records, runtime } = this.parts
    const batch = this.unsaved.get(sheetNumber)
    if (!batch) return
    this.writer ??= runtime.uuid().slice(-12)
    const { writer } = this
    let seen = await records.readNote<SheetNote>(batch.id)
    while (!seen.value?.writers.some(([name, number]) => name === writer && number === batch.number)) {
      const sheet = new Sheet()
      if (seen.value) sheet.add(seen.value)
      sheet.add(batch.contents, batch.shiftMs)
      const others = seen.value?.writers.filter(([name]) => name !== writer) ?? []
      const writers = [...others, [writer, batch.number] as const].slice(-MOST_WRITERS)
      const note: SheetNote = { ...sheet.contents(), writers }
      seen = await records.writeNote(batch.id, note, DAYS_KEPT * DAY, seen.revision)
    }
    this.unsaved.delete(sheetNumber)
  }
}

const MOST_SEGMENTS = 8
const LONGEST_WORD = 32

/** `payouts`, `payment_intents`, `createCharge`, `v2` or `oauth2`. An id, a token or an address is none of these. */
const WORD = /^(v\d{1,2}(\.\d)?|[A-Za-z]?[a-z]+([-_.:][a-z]+|[A-Z][a-z]{2,})*\d?)$/

/**
 * A route's name in the report. One that ends in `*` says little, so it is told by the request's path, with `:id` for
 * each segment that is not a plain word: `POST /v1/orders/:id/pay`.
 */
export function reportedRoute(route: string, url: string): string {
  if (!route.endsWith('*')) return route
  const segments = (url.split(/[?#]/, 1)[0] ?? '').split('/', 2 * MOST_SEGMENTS).filter(Boolean)
  const shown = segments
    .slice(0, MOST_SEGMENTS)
    .map((segment) => (segment.length <= LONGEST_WORD && WORD.test(segment) ? segment : ':id'))
  return `${route.split(' ', 1)[0]} /${shown.join('/')}${segments.length > MOST_SEGMENTS ? '/…' : ''}`
}
