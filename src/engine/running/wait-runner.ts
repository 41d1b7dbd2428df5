/** Takes a run into one of its waits, and past it once the model says that it is over. */
import { type EffectTerms, type ItemCounts, type KeyRecord, openWait } from '../../model/record.js'
import { keepCaught, nextMove } from '../../model/steps.js'
import { passWait, recordLook, startWait } from '../../model/waits.js'
import type { Parts } from '../parts.js'
import { signalSlot } from '../storage/slots.js'
import { encodeValue } from '../work/values.js'
import type { Executor } from './executor.js'
import type { Journal } from './journal.js'

export interface WaitWork {
  readonly terms: EffectTerms
  /** Takes the store's time. */
  wakesAt(now: number): number
  readonly meanwhile?: Uint8Array | undefined
  /** Only for a batch. `ends` is what it gave last. Undefined if it had to stop. Rejects if the store fails. */
  look?(batch: KeyRecord, ends: Uint8Array | undefined, mayGoOn: () => boolean): Promise<Sight | undefined>
}

/** What a batch has seen, once it has started all its items. */
export interface Sight {
  /** Undefined if no more of them have ended. */
  readonly ends: Uint8Array | undefined
  readonly counts: ItemCounts
  readonly isFinished: boolean
  /** Lets the items expire whose ends are now saved. */
  letGo(): Promise<void>
}

export class WaitRunner<Client> {
  constructor(
    private readonly parts: Parts<Client>,
    private readonly executor: Executor<Client>,
    private readonly work: WaitWork,
    private readonly position: number,
  ) {}

  /** `caught` is what the handler caught from the step before. Rejects if the store fails. */
  async start(caught: Uint8Array | undefined): Promise<void> {
    const { work, position } = this
    const plan = { wakesAt: work.wakesAt, meanwhile: await this.seal(work.meanwhile) }
    await this.executor.journal.writeIfOwned((record, now) => {
      if (nextMove(record, position, work.terms, now).move !== 'start') return undefined
      const started = startWait(keepCaught(record, position, caught), position, work.terms, plan, now)
      return passWait(started, now) ?? started
    })
  }

  /** Passes the wait if it is over. True if it is known not to be. Rejects if the store fails. */
  async goesOn(mayGoOn: () => boolean): Promise<boolean> {
    const { journal } = this.executor
    if (this.work.look) return this.look(this.work.look, mayGoOn)
    const { record } = await journal.writeIfOwned(passWait)
    return record !== undefined && openWait(record) !== undefined
  }

  private async look(look: NonNullable<WaitWork['look']>, mayGoOn: () => boolean): Promise<boolean> {
    const { runtime, payloads, backlog } = this.parts
    const { journal, claimed } = this.executor
    const before = journal.latest().record ?? claimed
    const startedAt = runtime.now()
    const stored = openWait(before)?.value
    const sight = await look(
      before,
      stored && (await payloads.loadWhole(claimed, this.work.terms.name, stored)),
      mayGoOn,
    )
    if (!sight) return false
    const seen = { ...sight, ends: await this.seal(sight.ends), tookMs: runtime.now() - startedAt }
    const { written, record } = await journal.writeIfOwned((latest, now) => recordLook(latest, seen, now))
    if (!written || !record) return false
    if (stored && seen.ends) void backlog.add(() => payloads.discard(before, record))
    await sight.letGo()
    return !sight.isFinished
  }

  private async seal(payload: Uint8Array | undefined): Promise<Uint8Array | undefined> {
    const sealed = this.executor.seal(this.work.terms.name, { outcome: 'executed', payload })
    await sealed?.saveChunks?.()
    return sealed?.payload
  }
}

/** The value of a wait that is over: that of the signal that it took, or else undefined. */
export async function takenSignal(
  { payloads }: Pick<Parts, 'payloads'>,
  journal: Journal<unknown>,
  name: string,
): Promise<Uint8Array> {
  const { record } = journal.latest()
  const value = record?.signals.find((signal) => signal.name === name && signal.fate === 'taken' && signal.value)?.value
  return record && value ? payloads.loadWhole(record, signalSlot(name), value) : encodeValue(undefined)
}
