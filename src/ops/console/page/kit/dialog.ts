/** What every dialog is made of: its frame, its groups of fields, and the notice of what became of its change. */

import { signedIn } from './api.js'
import { button, byId, type Child, checkField, errorBox, field, fill, h, select } from './dom.js'
import { refreshNow } from './live.js'

let savesUnderWay = 0

/** Its buttons stay in sight, and it cannot be cancelled while it saves. */
export class Dialog {
  readonly confirm = h('button')
  readonly cancel = button('Cancel', '', () => this.dismiss())
  /** What the confirming button does. An error that it throws is shown. */
  onConfirm: () => Promise<void> | void = () => {}
  readonly closing = new AbortController()

  private readonly problem = errorBox()
  private readonly body = h('div', { className: 'stack body' })
  private readonly element: HTMLDialogElement
  /** What Cancel and Esc do. */
  private dismiss = (): void => this.close()

  /** `subject` says which keys the dialog is about. */
  constructor(title: string, subject: Child) {
    const form = h(
      'form',
      {},
      h('header', {}, h('h2', {}, title), subject),
      this.body,
      h('footer', { className: 'stack' }, this.problem, h('div', { className: 'row' }, this.cancel, this.confirm)),
    )
    this.element = h('dialog', { ariaLabel: title }, form)
    // The second half of a double click must not answer the question that the first half brought up.
    this.confirm.onclick = (event) => {
      if (event.detail > 1) event.preventDefault()
    }
    form.onsubmit = (event) => {
      event.preventDefault()
      void this.submit()
    }
    // Browsers let a page refuse only the first Esc once it has become a `cancel` event.
    this.element.onkeydown = (event) => {
      if (event.key !== 'Escape') return
      event.preventDefault()
      this.dismiss()
    }
    this.element.onclose = () => {
      this.element.remove()
      this.closing.abort()
      refreshNow()
    }
  }

  get isOpen(): boolean {
    return this.element.open
  }

  show(...content: Child[]): void {
    fill(this.body, ...content)
    this.body.scrollTop = 0
    if (this.element.isConnected || this.closing.signal.aborted) return
    document.body.append(this.element)
    this.element.showModal()
  }

  showProblem(text: string): void {
    this.problem.textContent = text
    // The error message pushes the fields down, and the field to correct must stay in sight.
    this.body.querySelector('label:focus-within')?.scrollIntoView({ block: 'nearest' })
  }

  offer(text: string, isDangerous: boolean): void {
    Object.assign(this.confirm, { textContent: text, className: isDangerous ? 'danger' : 'primary', hidden: false })
  }

  /** Leaves only the way out. */
  offerNothing(): void {
    this.confirm.hidden = true
    this.cancel.textContent = 'Close'
  }

  close(): void {
    this.element.close()
  }

  /**
   * Runs a change, during which the dialog stays open and the browser asks before it leaves the page. If the change can
   * be stopped, Cancel and Esc do that.
   */
  async saving<Result>(change: () => Promise<Result>, stop?: () => void): Promise<Result> {
    const { confirm, cancel, dismiss } = this
    const [confirmText, cancelText] = [confirm.textContent, cancel.textContent]
    confirm.textContent = 'Saving…'
    if (stop) cancel.textContent = 'Stop'
    cancel.disabled = !stop
    this.dismiss = () => stop?.()
    savesUnderWay++
    try {
      return await change()
    } finally {
      savesUnderWay--
      this.dismiss = dismiss
      cancel.disabled = false
      cancel.textContent = cancelText
      confirm.textContent = confirmText
    }
  }

  private async submit(): Promise<void> {
    // A disabled button would lose the focus, and Esc would then pass the dialog by.
    if (this.confirm.hidden || this.confirm.ariaDisabled === 'true') return
    this.confirm.ariaDisabled = 'true'
    this.problem.textContent = ''
    try {
      await this.onConfirm()
    } catch (error) {
      this.showProblem((error as Error).message)
    }
    this.confirm.ariaDisabled = 'false'
    if (this.confirm.hidden) this.cancel.focus()
  }
}

/** A dialog belongs to the view that opened it. */
export function closeDialogs(): void {
  for (const dialog of document.querySelectorAll('dialog')) dialog.close()
}

addEventListener('beforeunload', (event) => {
  if (savesUnderWay > 0) event.preventDefault()
})

/** A group of fields. It reads as its part of a request, or throws what to correct. */
export interface Form {
  readonly fields: readonly Node[]
  read(): object
}

const TYPED_NAME = 'unavez-by'
const WITHOUT_BODY = [204, 205, 304]
const FORMATS = { 'application/json': 'JSON', 'text/plain': 'Text', 'application/xml': 'XML' }

export function signatureForm(): Form {
  const reason = h('textarea', { rows: 2, required: true, maxLength: 1000, autofocus: true })
  const reasonField = field('Reason', reason, 'What you checked, and where. It stays in the key’s history.')
  const readReason = (): string => filledIn(reason, 'Write a reason: what you checked, and where.')
  const name = signedIn()?.name
  if (name) {
    const signed = h('p', { className: 'soft' }, 'Signed as ', h('b', {}, name), '.')
    return { fields: [reasonField, signed], read: () => ({ reason: readReason() }) }
  }
  const value = localStorage.getItem(TYPED_NAME) ?? ''
  const by = h('input', { required: true, maxLength: 200, value, autocomplete: 'name' })
  return {
    fields: [reasonField, field('Your name', by)],
    read() {
      localStorage.setItem(TYPED_NAME, by.value)
      return { reason: readReason(), by: filledIn(by, 'Write your name.') }
    },
  }
}

export function valueForm(source: 'step' | 'work'): Form {
  const value = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  const nothing = h('input', { type: 'checkbox' })
  nothing.onchange = () => {
    value.disabled = nothing.checked
  }
  const hint = `What the ${source} would have returned, as JSON, with every member that later code reads.`
  return {
    fields: [field('Value', value, hint), checkField(nothing, `This ${source} returns nothing.`)],
    read: () => (nothing.checked ? { response: { status: 204 } } : { value: value.value }),
  }
}

export function responseForm(hint = 'What the caller should have got.'): Form {
  const status = h('input', { type: 'number', min: '200', max: '599', value: '201', required: true })
  const format = select(FORMATS)
  const body = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  // An empty body would be replayed for good, so it must be meant.
  status.oninput = () => {
    body.disabled = format.disabled = WITHOUT_BODY.includes(status.valueAsNumber)
  }
  return {
    fields: [
      h('div', { className: 'pair' }, field('Status', status), field('Format', format)),
      field('Response body', body, hint),
    ],
    read() {
      if (body.disabled) return { response: { status: status.valueAsNumber } }
      filledIn(body, 'The body is blank. Write what the caller should have got, or give status 204 for no body.')
      if (format.value === 'application/json') checkJson(body)
      const headers = { 'content-type': `${format.value}; charset=utf-8` }
      return { response: { status: status.valueAsNumber, headers, body: body.value } }
    },
  }
}

function filledIn(input: HTMLInputElement | HTMLTextAreaElement, advice: string): string {
  if (input.value.trim() !== '') return input.value
  input.focus()
  throw new Error(advice)
}

function checkJson(body: HTMLTextAreaElement): void {
  try {
    // The server drops a byte order mark that was pasted along.
    JSON.parse(body.value.replace(/^\ufeff/, ''))
  } catch (error) {
    const place = /line \d+ column \d+/.exec((error as Error).message)?.[0]
    body.focus()
    throw new Error(`The body is not valid JSON${place ? `, at ${place}` : ''}. Correct it, or choose another format.`)
  }
}

const BRIEF_MS = 8000

/** A notice lies over every view, so it is seen wherever the operator has gone. It stays unless it is `brief`. */
export function announce(kind: 'brief' | 'lasting' | 'bad', ...content: Child[]): void {
  const notice = h('div', { className: `notice ${kind}` }, h('p', {}, ...content))
  notice.append(button('Dismiss', 'quiet', () => notice.remove()))
  for (const earlier of byId('notices').querySelectorAll('.brief')) earlier.remove()
  byId('notices').append(notice)
  if (kind === 'brief') setTimeout(() => notice.remove(), BRIEF_MS)
}
