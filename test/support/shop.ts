/** An Express app of 30 routes, laid out as a grown one is. */
import { beforeReplay, guardRoutes } from '../../src/adapters/express.js'

const RESOURCES = ['charges', 'payouts', 'refunds', 'transfers']
const ACTIONS = [
  ['post', '/'],
  ['put', '/:id'],
  ['patch', '/:id'],
  ['delete', '/:id'],
  ['post', '/:id/cancel'],
]

/** The name of each route but `POST /pay`, whose functions the test gives. */
export const SHOP_ROUTES = [
  ...RESOURCES.flatMap((resource) =>
    ACTIONS.map(([method, path]) => `${method.toUpperCase()} /v1/${resource}${path === '/' ? '' : path}`),
  ),
  'POST /v1/shops/:shop/orders/:id/pay',
  'POST /v1/shops/:shop/orders/:id/refund',
  'POST /v2/shops/:shop/orders/:id/pay',
  'POST /v2/shops/:shop/orders/:id/refund',
  'POST /backOffice/:region/credits',
  'POST /backOffice/:region/fees/:id',
  'POST /subscriptions',
  'PUT /subscriptions',
  'POST /orders/:id/pay',
]

/** `app` has its outer middleware already. Half of the routes are added before the line that guards them. */
export function addShop(express, app, guard, pay, handler = (_req, res) => res.sendStatus(201)) {
  const v1 = express.Router()
  app.use('/v1', v1)
  for (const resource of RESOURCES) {
    const router = express.Router()
    for (const [method, path] of ACTIONS) router[method](path, beforeReplay(express.json()), handler)
    v1.use(`/${resource}`, router)
  }

  guardRoutes(app, guard, { tenant: 'shop' })

  const orders = express.Router({ mergeParams: true }).post('/:id/pay', handler).post('/:id/refund', handler)
  v1.use('/shops/:shop/orders', orders)
  app.use(['/v0', '/v2/shops/:shop'], express.Router().use('/orders', orders))
  const backOffice = express().post('/credits', handler).use('/fees', express.Router().post('/:id', handler))
  app.use('/backOffice/:region', backOffice)
  app.route('/subscriptions').all(beforeReplay(express.json())).post(handler).put(handler)
  app.post('/orders/:id/pay', handler)
  return app.use(express.Router().post('/pay', pay))
}
