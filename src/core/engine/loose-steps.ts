import type { Events } from '../events.js'
import type { Ending } from '../model/endings.js'
import type { Outcome, Reason } from '../model/record.js'
import { stepIdOf } from '../step-id.js'
import type { Records } from '../storage/records.js'
import type { Transaction } from '../storage/store.js'
import type { Halt, StepAnswer, StepEnding, StepWork } from './step-work.js'
import { inspect } from './work-transaction.js'

/** The steps of a request that runs unguarded. Each runs when it is called, and none is recorded. */
export class LooseSteps<Client = unknown> {
  halt: Halt | undefined
  underWay: string | undefined
  private hasEffect = false
  private doubt: Reason | undefined

  constructor(
    private readonly records: Records<Client>,
    private readonly events: Events,
    private readonly operationId: string,
  ) {}

  async run(work: StepWork<Client>): Promise<StepAnswer> {
    const { name } = work.terms
    this.underWay = name
    const ending = await this.perform(work)
    this.underWay = undefined
    this.hasEffect ||= ending.outcome === 'executed'
    if (ending.outcome === 'unknown') {
      this.doubt ??= ending.reason
      // If the step threw, its handler gets that error, and may go on as it would with no guard.
      const message = `The outcome of the step "${name}" is not known`
      return { kind: 'halt', halt: { kind: 'doubt', message, reason: ending.reason } }
    }
    if (ending.value) return { kind: 'value', value: ending.value }
    return { kind: 'error', error: ending.outcome === 'not-executed' ? ending.error : undefined }
  }

  haltWith(kind: Halt['kind'], message: string, reason: Reason = { cause: 'throw' }): StepAnswer {
    if (!this.halt) this.events.fault('steps', message)
    this.halt ??= { kind, message, reason }
    return { kind: 'halt', halt: this.halt }
  }

  withoutValue(name: string, _outcome: Outcome, problem: string): StepEnding {
    this.events.fault('value', `The value of the step "${name}" cannot be stored. ${problem}.`)
    return { outcome: 'unknown', reason: { cause: 'value-not-stored' } }
  }

  /** A retry could not skip the steps that have run. So a run that stops after one of them must not free its key. */
  review(ending: Ending): Ending {
    if (ending.outcome === 'executed' && !ending.isRejection) return ending
    if (this.doubt) return { outcome: 'unknown', reason: this.doubt }
    if (ending.outcome !== 'not-executed') return ending
    const isUndone = !this.hasEffect || ending.startsOver
    return isUndone && this.underWay === undefined
      ? ending
      : { outcome: 'unknown', reason: ending.reason ?? { cause: 'declared' } }
  }

  private async perform({ terms, perform }: StepWork<Client>): Promise<StepEnding> {
    const id = stepIdOf(this.operationId, terms.name)
    if (!terms.transactional) return perform(id, undefined)
    let transaction: Transaction<Client> | undefined
    try {
      transaction = await this.records.begin()
      const ending = await perform(id, transaction.client)
      if (ending.outcome === 'executed') await this.records.commit(transaction)
      const isUnproven =
        ending.outcome === 'not-executed' && ending.restsOnRollback && (await inspect(transaction)) === 'wrote-nothing'
      return isUnproven ? { outcome: 'unknown', reason: { cause: 'throw', error: ending.error } } : ending
    } catch {
      return { outcome: 'unknown', reason: { cause: 'connection-lost' } }
    } finally {
      await transaction?.rollback()
    }
  }
}
