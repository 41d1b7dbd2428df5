/** Shows the view that the address names, to whoever has a token. */
import { keyView } from './key/view.js'
import { closeDialogs } from './kit/dialog.js'
import { byId, fill, h } from './kit/dom.js'
import { stopWatching, type View, watch } from './kit/live.js'
import { type Operator, signedIn, token, useToken } from './kit/session.js'
import { ListView } from './list/view.js'
import { reportView } from './report/view.js'
import { onShortcut } from './shortcuts.js'
import { signInForm } from './sign-in.js'

function navigate(): void {
  stopWatching()
  closeDialogs()
  const place = new URLSearchParams(location.hash.slice(1))
  if (place.has('token')) {
    useToken(place.get('token'))
    place.delete('token')
    history.replaceState(null, '', `#${place}`)
  }
  if (token() === null) return askForToken('')

  const view = viewOf(place)
  const isReport = place.get('view') === 'report'
  byId('to-keys').ariaCurrent = isReport ? null : 'page'
  byId('to-report').ariaCurrent = isReport ? 'page' : null
  show(view.title, view.nodes)
  watch(view, { onOperator, onBadToken })
}

function viewOf(place: URLSearchParams): View {
  if (place.get('view') === 'report') return reportView(place)
  const [tenant, key] = [place.get('tenant'), place.get('key')]
  return tenant && key ? keyView({ tenant, key }) : new ListView(place)
}

function show(title: string, nodes: readonly Node[]): void {
  document.title = `${title} · unavez console`
  byId('sections').hidden = byId('account').hidden = token() === null
  fill(byId('view'), ...nodes)
  scrollTo(0, 0)
  byId('view').querySelector<HTMLElement>('h1[tabindex], input')?.focus({ preventScroll: true })
}

function askForToken(problem: string): void {
  stopWatching()
  useToken(null)
  fill(byId('operator'))
  const form = signInForm(problem, (given) => {
    useToken(given)
    navigate()
  })
  show('Sign in', [form])
}

function onOperator({ name, readOnly }: Operator): void {
  fill(byId('operator'), name && h('bdi', {}, name), readOnly && h('span', { className: 'badge' }, 'read-only'))
}

function onBadToken(): void {
  const what = signedIn() ? 'Your token is no longer accepted.' : 'That token was not accepted.'
  askForToken(`${what} It may have been changed, and a server that is given none makes a new one at each start.`)
}

// The list finds its own place again, once its rows are there.
history.scrollRestoration = 'manual'
byId('sign-out').onclick = () => askForToken('')
addEventListener('hashchange', navigate)
addEventListener('keydown', onShortcut)
navigate()
