import type { KeyRecord, StepRecord } from '../model/record.js'
import { finishStep, type StepResult, stepPassedOver } from '../model/steps.js'
import type { Lease } from './lease.js'
import type { Parts } from './parts.js'
import type { StepEnding } from './step-work.js'

/** Each write carries the whole record, so the values of one operation's steps must stay small. */
export const MOST_STEP_BYTES = 1024 * 1024
export const TOO_LARGE = `The values of one operation's steps may take ${MOST_STEP_BYTES} bytes together`

/** One run's place among its key's recorded steps. It seals their results, and saves them. */
export class StepJournal {
  /** How many steps this run has passed. */
  position = 0
  /** What became of the last step, until the record is known to have it. */
  unsaved: StepResult | undefined

  constructor(
    private readonly parts: Pick<Parts, 'vault'>,
    private readonly lease: Pick<Lease, 'latest' | 'owner' | 'save'>,
    readonly claimed: KeyRecord,
  ) {}

  /** The first recorded step that this run has not come to. */
  passedOver(): StepRecord | undefined {
    const { record } = this.lease.latest()
    return record && stepPassedOver(record, this.position)
  }

  /** Gives the record the last step's result, if it may lack it. */
  withUnsaved(record: KeyRecord, now: number): KeyRecord | undefined {
    return this.unsaved && finishStep(record, this.lease.owner, this.unsaved, now)
  }

  /** Undefined if the store has not taken it in time. */
  async save(result: StepResult): Promise<KeyRecord | undefined> {
    this.unsaved = result
    const saved = await this.lease.save((record, now) => finishStep(record, this.lease.owner, result, now))
    if (saved) this.unsaved = undefined
    return saved?.record
  }

  hasRoomFor(value: Uint8Array): boolean {
    const steps = this.lease.latest().record?.steps ?? []
    return steps.reduce((size, step) => size + (step.value?.length ?? 0), value.length) <= MOST_STEP_BYTES
  }

  seal(name: string, ending: StepEnding): StepResult {
    if (ending.outcome === 'unknown') return { name, outcome: 'unknown', hadEffect: ending.hadEffect }
    if (ending.outcome === 'executed') return { name, outcome: 'executed', value: this.sealValue(name, ending.value) }
    return { name, ...ending, value: ending.value && this.sealValue(name, ending.value) }
  }

  sealValue(name: string, value: Uint8Array): Uint8Array {
    return this.parts.vault.seal(this.claimed, `step ${name}`, value)
  }

  /** Throws if the value cannot be read. */
  openValue(name: string, value: Uint8Array): Uint8Array {
    return this.parts.vault.open(this.claimed, `step ${name}`, value)
  }
}
