/** The frame of every dialog. */

import { ApiError, SIGN_IN_AGAIN } from './api.js'
import { button, type Child, errorBox, fill, h } from './dom.js'
import { refreshNow } from './live.js'

const openDialogs = new Set<Dialog>()
let savesUnderWay = 0

/** Its buttons stay in sight, and it cannot be cancelled while it saves. */
export class Dialog {
  readonly confirm = h('button')
  readonly cancel = button('Cancel', '', () => this.dismiss())
  /** What the confirming button does. An error that it throws is shown. */
  onConfirm: () => Promise<void> | void = () => {}
  readonly closing = new AbortController()

  private readonly back = h('button', { type: 'button', className: 'back', hidden: true }, 'Back')
  private readonly problem = errorBox()
  private readonly body = h('div', { className: 'stack body' })
  private readonly element: HTMLDialogElement
  private isSetAside = false
  /** What Cancel and Esc do. */
  private dismiss = (): void => this.close()

  /** `subject` says which keys the dialog is about. */
  constructor(title: string, subject: Child) {
    const form = h(
      'form',
      {},
      h('header', {}, h('h2', {}, title), subject),
      this.body,
      h(
        'footer',
        { className: 'stack' },
        this.problem,
        h('div', { className: 'row' }, this.back, this.cancel, this.confirm),
      ),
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
      if (!this.isSetAside && !this.element.open) this.close()
    }
  }

  get isOpen(): boolean {
    return openDialogs.has(this)
  }

  show(...content: Child[]): void {
    fill(this.body, ...content)
    this.body.scrollTop = 0
    if (this.element.isConnected || this.closing.signal.aborted) return
    openDialogs.add(this)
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

  /** With no function, there is no way back. */
  offerBack(goBack: (() => void) | undefined): void {
    this.back.hidden = !goBack
    this.back.onclick = () => {
      this.showProblem('')
      goBack?.()
    }
  }

  close(): void {
    if (!openDialogs.delete(this)) return
    this.element.close()
    this.element.remove()
    this.closing.abort()
    refreshNow()
  }

  /** Takes it out of sight, with all that was typed in it. */
  setAside(): void {
    this.isSetAside = true
    this.element.close()
  }

  bringBack(): void {
    if (!this.isSetAside) return
    this.isSetAside = false
    this.element.showModal()
    if (this.problem.textContent?.includes(SIGN_IN_AGAIN)) this.showProblem('')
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
      if (error instanceof ApiError && error.code === 'token') refreshNow()
    }
    this.confirm.ariaDisabled = 'false'
    if (this.confirm.hidden) this.cancel.focus()
  }
}

/** A dialog belongs to the view that opened it. */
export function dialogs(): Dialog[] {
  return [...openDialogs]
}

addEventListener('beforeunload', (event) => {
  if (savesUnderWay > 0) event.preventDefault()
})
