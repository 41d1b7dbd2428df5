/** The dialog that settles a selection: the verdict, then a preview, then each key's result. */
import type { KeyJson } from '../../present.js'
import { Dialog } from '../kit/dialog.js'
import { type Child, checkField, fill, h, setText } from '../kit/dom.js'
import { type Form, responseForm, signatureForm, valueForm } from '../kit/forms.js'
import { refreshNow } from '../kit/live.js'
import { announce } from '../kit/notices.js'
import { countOf, HOW_TO_FIND_OBSERVED } from '../kit/words.js'
import { describe, type Filter } from '../list/filter.js'
import type { Selection } from '../list/selection.js'
import { type KeyResult, resultOf, sendInBatches, unknownKeysMatching } from './batches.js'
import { isDone, resultsOf } from './results.js'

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
  /** Undefined for all that match the filter. */
  private readonly chosen: readonly KeyJson[] | undefined
  private readonly takesValue: boolean
  private readonly progress = h('div', { className: 'stack' })

  constructor(
    private readonly outcome: Outcome,
    private readonly selection: Selection,
    private readonly filter: Filter,
  ) {
    const { keys, isAllMatching } = selection
    this.words = outcome.replace('-', ' ')
    this.chosen = isAllMatching ? undefined : keys
    this.takesValue = keys.every(({ kind }) => kind === 'once')
    const subject = isAllMatching ? `All unknown keys${describe(filter)}` : `${countOf(keys.length, 'key')} selected`
    this.dialog = new Dialog(`Settle as ${this.words}`, h('p', { className: 'soft' }, subject))
  }

  open(): void {
    const forms: Form[] = [signatureForm()]
    if (this.outcome === 'executed') {
      forms.push(this.takesValue ? valueForm('work') : responseForm('What each caller should have got.'))
    }
    this.dialog.offer('Preview', false)
    // The filter goes by the first claim, so the server must hold back the keys that ran again after the period.
    const basis = { outcome: this.outcome, until: this.filter.until || undefined }
    this.dialog.onConfirm = () => this.preview(Object.assign({ ...basis }, ...forms.map((form) => form.read())))
    this.dialog.show(this.consequence(), ...forms.flatMap(({ fields }) => fields), this.progress)
  }

  private async preview(verdict: object): Promise<void> {
    const { signal } = this.dialog.closing
    try {
      fill(this.progress, h('p', { className: 'soft' }, 'Finding the keys…'))
      const keys = this.chosen ?? (await unknownKeysMatching(this.filter, signal))
      // The body of a response would be handed to the code as its value, though nobody meant it as one.
      const fits = ({ kind }: KeyJson): boolean => this.outcome !== 'executed' || (kind === 'once') === this.takesValue
      const fitting = keys.filter(fits)
      const advance = this.startProgress('Checked', fitting.length)
      const { results, error } = await sendInBatches(fitting, { ...verdict, dryRun: true }, signal, advance)
      if (error) throw error
      if (signal.aborted) return
      const others = keys.filter((key) => !fits(key)).map((key) => resultOf(key, 'refused', 'another-kind'))
      this.showPreview([...results, ...others], verdict)
    } finally {
      fill(this.progress)
    }
  }

  private showPreview(results: readonly KeyResult[], verdict: object): void {
    const { dialog } = this
    const isAnyEarly = results.some(({ code }) => code === 'too-early')
    const observed = results.filter(({ key }) => key.observed).length
    const force = h('input', { type: 'checkbox' })
    const isToSend = (preview: KeyResult): boolean =>
      preview.result === 'settled' || (force.checked && preview.code === 'too-early')
    const offer = (): void => {
      const count = results.filter(isToSend).length
      const verb = this.outcome === 'executed' ? 'Settle' : 'Free'
      dialog.offer(`${verb} ${countOf(count, 'key')}`, this.outcome === 'not-executed')
      dialog.confirm.hidden = count === 0
    }
    force.onchange = offer
    offer()
    dialog.onConfirm = () => this.send(results, isToSend, force.checked ? { ...verdict, force: true } : verdict)
    const sure = 'Force those in the grace period too. I am sure that none has paid or ever can.'
    // A second Enter on “Preview” must not pass for the confirmation.
    dialog.cancel.focus()
    dialog.show(
      h(
        'p',
        { role: 'status' },
        results.length > 0 ? 'Nothing has been changed yet.' : 'No unknown key matches any more.',
      ),
      this.consequence(),
      observed > 0 &&
        h(
          'p',
          { className: 'callout bad' },
          `${countOf(observed, 'key')} ran in observe mode. ${HOW_TO_FIND_OBSERVED}`,
        ),
      resultsOf(results, true),
      isAnyEarly && checkField(force, sure),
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
    this.selection.clear()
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
