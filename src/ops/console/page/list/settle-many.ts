/**
 * The dialog for one verdict on many keys: the verdict, a preview, and each key's result. The keys are sent a batch at
 * a time, so that it can show its progress and be stopped.
 */

import type { KeyJson } from '../../present.js'
import { ApiError, post } from '../kit/api.js'
import { Dialog } from '../kit/dialog.js'
import { type Child, checkField, fill, h, setText } from '../kit/dom.js'
import { type Form, newIdField, type ResultForm, responseForm, signatureForm, valueForm } from '../kit/forms.js'
import { refreshNow } from '../kit/live.js'
import { announce } from '../kit/notices.js'
import { countOf, HOW_TO_FIND_OBSERVED } from '../kit/words.js'
import { type Filter, filtersIn } from './filter.js'
import { isDone, type KeyResult, resultsOf } from './results.js'

type Outcome = 'executed' | 'not-executed'

const CONSEQUENCES: Record<Outcome, string> = {
  executed:
    'Each key is completed, and its retries get this same answer. The work will not run again. This cannot be undone.',
  'not-executed':
    'Each key is freed, and its next retry runs the work again. Any that did move money may be paid twice.',
}

export class ManyDialog {
  private readonly dialog: Dialog
  private readonly words: string
  private readonly takesValue: boolean
  private readonly signature: Form
  /** Undefined for "not executed". */
  private readonly result: ResultForm | undefined
  private readonly newId = h('input', { type: 'checkbox' })
  private readonly progress = h('div', { className: 'stack' })

  constructor(
    private readonly outcome: Outcome,
    private readonly keys: readonly KeyJson[],
    private readonly filter: Filter,
    private readonly onSent: () => void,
  ) {
    this.words = outcome.replace('-', ' ')
    this.takesValue = keys.every(({ kind }) => kind === 'once')
    const { search } = filter
    const subject = [`${countOf(keys.length, 'key')} selected`, search && `matching “${search}”`, filtersIn(filter)]
    this.dialog = new Dialog(
      `Settle as ${this.words}`,
      h('p', { className: 'soft' }, subject.filter(Boolean).join('; ')),
    )
    this.signature = signatureForm(this.dialog.closing.signal)
    if (outcome === 'executed') {
      this.result = this.takesValue ? valueForm('work') : responseForm('What each caller should have got.')
    }
  }

  open(): void {
    const { dialog, signature, result } = this
    // The filter goes by the first claim, so the server must hold back the keys that ran again after the period.
    const basis = { outcome: this.outcome, until: this.filter.until || undefined }
    const readResult = (): object => result?.read() ?? { newId: this.newId.checked }
    dialog.onConfirm = () => this.preview({ ...basis, ...signature.read(), ...readResult() })
    dialog.offer('Preview', false)
    dialog.offerBack(undefined)
    dialog.show(this.consequence(), ...signature.fields, ...(result?.fields ?? [newIdField(this.newId)]), this.progress)
  }

  private async preview(verdict: object): Promise<void> {
    const { signal } = this.dialog.closing
    // The fields can still be typed in while the keys are checked.
    const resultText = this.result?.text()
    // The body of a response would be handed to the code as its value, though nobody meant it as one.
    const fits = ({ kind, stepInDoubt }: KeyJson): boolean =>
      !this.result || stepInDoubt !== null || (kind === 'once') === this.takesValue
    const fitting = this.keys.filter(fits)
    const advance = this.startProgress('Checked', fitting.length)
    const { results, error } = await sendInBatches(fitting, { ...verdict, dryRun: true }, signal, advance)
    fill(this.progress)
    if (error) throw error
    if (signal.aborted) return
    const others = this.keys.filter((key) => !fits(key)).map((key) => resultOf(key, 'refused', 'another-kind'))
    this.showPreview([...results, ...others], verdict, resultText)
  }

  private showPreview(results: readonly KeyResult[], verdict: object, resultText: string | undefined): void {
    const { dialog } = this
    const isEarly = ({ code }: KeyResult): boolean => code === 'too-early'
    const isToSend = ({ result }: KeyResult): boolean => result === 'settled' || result === 'forced'
    const observed = results.filter(({ key }) => key.observed).length
    const hasNewId = 'newId' in verdict && verdict.newId === true
    const force = h('input', { type: 'checkbox' })
    const groups = h('div')
    const drawPlan = (): void => {
      const plan = results.map((one): KeyResult => (force.checked && isEarly(one) ? { ...one, result: 'forced' } : one))
      const count = plan.filter(isToSend).length
      fill(groups, resultsOf(plan, true))
      const verb = this.outcome === 'executed' ? 'Settle' : 'Free'
      dialog.offer(`${verb} ${countOf(count, 'key')}`, this.outcome === 'not-executed')
      dialog.confirm.hidden = count === 0
      dialog.onConfirm = () => this.send(plan, isToSend, force.checked ? { ...verdict, force: true } : verdict)
    }
    force.onchange = drawPlan
    drawPlan()
    dialog.offerBack(() => {
      this.open()
      dialog.confirm.focus()
    })
    const sure = 'Force those in the grace period too. I am sure that none has paid or ever can.'
    const warning = `${countOf(observed, 'key')} ran in observe mode. ${HOW_TO_FIND_OBSERVED}`
    // A second Enter on “Preview” must not pass for the confirmation.
    dialog.cancel.focus()
    dialog.show(
      h('p', { role: 'status' }, 'Nothing has been changed yet.'),
      this.consequence(),
      resultText !== undefined && h('pre', { tabIndex: 0, ariaLabel: 'What retries will get' }, resultText),
      hasNewId && h('p', { className: 'callout' }, 'Each gets a new id, so the provider can no longer deduplicate it.'),
      observed > 0 && h('p', { className: 'callout bad' }, warning),
      groups,
      !hasNewId && results.some(isEarly) && checkField(force, sure),
    )
  }

  /** Sends those of `earlier` that `isToSend`. The others keep the results that they have. */
  private async send(
    earlier: readonly KeyResult[],
    isToSend: (result: KeyResult) => boolean,
    verdict: object,
  ): Promise<void> {
    const { dialog } = this
    const keys = earlier.filter(isToSend).map(({ key }) => key)
    const stop = new AbortController()
    const signal = AbortSignal.any([stop.signal, dialog.closing.signal])
    const advance = this.startProgress('Sent', keys.length)
    dialog.offerBack(undefined)
    dialog.show(this.progress)
    const { results, error } = await dialog.saving(
      () => sendInBatches(keys, verdict, signal, advance),
      () => stop.abort(),
    )
    dialog.showProblem(error?.message ?? '')
    this.showResults([...earlier.filter((result) => !isToSend(result)), ...results], verdict)
  }

  private showResults(results: readonly KeyResult[], verdict: object): void {
    const { dialog } = this
    const isUnsent = ({ result }: KeyResult): boolean => result === 'failed' || result === 'not-sent'
    const [done, unsent] = [results.filter(isDone).length, results.filter(isUnsent).length]
    const total = `${done.toLocaleString()} of ${countOf(results.length, 'key')} settled as ${this.words}.`
    this.onSent()
    refreshNow()
    if (!dialog.isOpen) {
      const doubt = results.some(({ result }) => result === 'failed') && ' More may have been.'
      return announce(unsent > 0 ? 'bad' : 'lasting', total, doubt, unsent > 0 && ' It was stopped before its end.')
    }
    dialog.offerNothing()
    if (unsent > 0) dialog.offer(`Send the other ${unsent.toLocaleString()}`, false)
    dialog.onConfirm = () => this.send(results, isUnsent, verdict)
    dialog.show(h('p', { role: 'status' }, h('b', {}, total)), resultsOf(results, false))
  }

  private consequence(): Child {
    return h('p', { className: this.outcome === 'executed' ? 'callout plain' : 'callout' }, CONSEQUENCES[this.outcome])
  }

  /** Gives the function that moves the bar on. */
  private startProgress(verb: string, total: number): (count: number) => void {
    const bar = h('progress', { max: Math.max(1, total), value: 0, ariaLabel: 'Progress' })
    const text = h('p', { className: 'soft' })
    const advance = (count: number): void => {
      bar.value += count
      setText(text, `${verb} ${bar.value.toLocaleString()} of ${total.toLocaleString()}…`)
    }
    advance(0)
    fill(this.progress, text, bar)
    this.progress.scrollIntoView({ block: 'nearest' })
    return advance
  }
}

const BATCH_SIZE = 100

/** It stops at `signal`, or when a batch gets no answer. The keys after that are `not-sent`. */
async function sendInBatches(
  keys: readonly KeyJson[],
  verdict: object,
  signal: AbortSignal,
  onBatch: (size: number) => void,
): Promise<{ results: KeyResult[]; error?: ApiError }> {
  const results: KeyResult[] = []
  const rest = (): KeyResult[] => keys.slice(results.length).map((key) => resultOf(key, 'not-sent'))
  while (results.length < keys.length && !signal.aborted) {
    const batch = keys.slice(results.length, results.length + BATCH_SIZE)
    // No step is named, so a key with a step in doubt is refused: the provider knows that step by an id of its own.
    const named = batch.map(({ tenant, key, attemptId }) => ({ tenant, key, attemptId }))
    try {
      const reply = await post<{ results: KeyResult[] }>('resolve-many', { ...verdict, keys: named })
      results.push(...reply.results.map((result, index) => ({ ...result, key: batch[index] as KeyJson })))
    } catch (error) {
      if (!(error instanceof ApiError)) throw error
      if (error.leavesDoubt) results.push(...batch.map((key) => resultOf(key, 'failed')))
      return { results: [...results, ...rest()], error }
    }
    onBatch(batch.length)
  }
  return { results: [...results, ...rest()] }
}

function resultOf(key: KeyJson, result: KeyResult['result'], code: string | null = null): KeyResult {
  return { key, result, code, message: null, latest: null }
}
