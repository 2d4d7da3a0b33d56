"""A Django project in one file, whose view sends. From this folder:

gunicorn --preload --workers 2 django_app:application
curl -X POST localhost:8000/orders/7
"""

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST
from messages import QUEUE, OrderPlaced

from nexus_trio import Producer, TransportError

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"])

producer = Producer(QUEUE)  # each process connects when it first sends


@require_POST
def place_order(request: HttpRequest, order_id: int) -> JsonResponse:
    try:
        message_id = producer.send(OrderPlaced(order_id))
    except TransportError:
        return JsonResponse({"error": "please try again"}, status=503)
    return JsonResponse({"message_id": message_id}, status=202)


urlpatterns = [path("orders/<int:order_id>", place_order)]
application = get_wsgi_application()
